"""Other programs' stores, laid out as those programs do."""

import hashlib
import json

LAYER = "application/vnd.ollama.image."


def blob(store, content):
    """Its entry in a manifest. `content` is a file, text, or a value for JSON."""
    if hasattr(content, "read_bytes"):
        data = content.read_bytes()
    else:
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
    digest = hashlib.sha256(data).hexdigest()
    put(store / "blobs" / f"sha256-{digest}", data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def manifest(store, **layers):
    """Each keyword is a kind of layer. A tuple gives several."""
    entries = [
        {"mediaType": LAYER + kind, **blob(store, content)}
        for kind, contents in layers.items()
        for content in (contents if isinstance(contents, tuple) else [contents])
    ]
    return {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": blob(store, {"model_format": "gguf"}),
        "layers": entries,
    }


def pull(store, place, **layers):
    """`place` is HOST/NAMESPACE/MODEL/TAG, or MODEL/TAG in ollama's library."""
    place = place if place.count("/") == 3 else f"registry.ollama.ai/library/{place}"
    return put(store / "manifests" / place, json.dumps(manifest(store, **layers)).encode())


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def contents(folder):
    """Enough to tell that nothing in it was touched."""
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}
