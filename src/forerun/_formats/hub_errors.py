"""Why the hub gave nothing, in words that name the remedy."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from forerun._errors import ForerunError, ModelError
from forerun._formats.atomic import lack_of_space
from forerun._formats.hub_cache import Repository, hub_folder

_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class Unavailable(ModelError):
    """A model could not be had from the hub. An earlier download may still do."""


class NotOnHub(Unavailable):
    """The hub has no repository of that name, or hides it."""


class Unreachable(Unavailable):
    """The network or the disk failed; the hub did not refuse the request."""

    name = reason = remedy = ""


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """`name` is the repository's, perhaps with @REVISION."""
    try:
        yield
    except ForerunError:
        raise
    except Exception as error:  # the hub lets the errors of its HTTP client through
        chain = _causes(error)
        refusals = filter(None, (_refusal(name, cause) for cause in chain))
        raise next(refusals, None) or _failure(name, chain) from None


def _causes(error: BaseException | None) -> list[BaseException]:
    """The hub's client reports many refusals as a missing file, caused by the real error."""
    chain = []
    while error and error not in chain:
        chain.append(error)
        error = error.__cause__
    return chain


def _refusal(name: str, error: BaseException) -> Unavailable | None:
    from huggingface_hub import errors

    response: Any = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    said = response.headers.get("X-Error-Message", "") if status else ""
    name, _, revision = name.partition("@")
    if revision and isinstance(error, errors.RevisionNotFoundError):
        return Unavailable(
            f"{name} has no branch, tag or commit {revision}; look one up at "
            f"https://huggingface.co/{name}/commits"
        )
    if isinstance(error, errors.GatedRepoError) and "fine-grained" not in said:
        return Unavailable(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, then log in "
            "with `hf auth login` or set HF_TOKEN"
        )
    if status == 403 and (said or "Authorization" in response.request.headers):
        why = f" ({said.rstrip('.')})" if said else ""
        return Unavailable(
            f"Hugging Face denies you {name}{why}; a fine-grained token needs the permission to "
            "read this repository, or public gated repositories: give it that at "
            "https://huggingface.co/settings/tokens, or set HF_TOKEN to another token"
        )
    if status == 401 and "Invalid credentials" in said:
        return Unavailable(
            f"Hugging Face does not accept your token, so {name} cannot be downloaded; log in "
            "again with `hf auth login`, or mend or unset HF_TOKEN"
        )
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return NotOnHub(
            f"{name} is not a local path, and Hugging Face has no such model open to you; "
            "check the name, or log in with `hf auth login` if it is private"
        )
    return None


def _failure(name: str, chain: list[BaseException]) -> Unreachable:
    from huggingface_hub import constants, errors

    # The missing file's own message blames the network, whatever happened.
    error = next((e for e in chain if not isinstance(e, errors.LocalEntryNotFoundError)), chain[0])
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    remedy, proxies = "check the network and the free disk space", _proxies()
    if full := lack_of_space(error):
        reason = f"{full} at {hub_folder()}: {getattr(error, 'strerror', '')}"
        remedy = "free some space or set HF_HUB_CACHE to another place"
    elif constants.is_offline_mode():
        reason, remedy = "HF_HUB_OFFLINE forbids using the network", "unset it"
    elif unknown := [variable for variable in proxies if proxies[variable] not in _PROXY_SCHEMES]:
        reason = f"the proxy in {' and '.join(unknown)} begins with {proxies[unknown[0]]}://"
        remedy = "write socks5://, socks5h://, http:// or https:// there, or unset it"
    elif proxies:
        remedy = f"check the network and the proxy in {' and '.join(proxies)}"
    repository, _, revision = name.partition("@")
    cached = Repository(repository, revision or None)
    held = (
        ""
        if (cached.newest() if revision else cached.folder.exists())
        else "is not on this machine and "
    )
    failure = Unreachable(
        f"{name} {held}could not be downloaded ({reason}); {remedy}, then try again: a "
        "download carries on where it stopped"
    )
    failure.name, failure.reason, failure.remedy = name, reason, remedy
    return failure


def _proxies() -> dict[str, str]:
    """The variables that name a proxy, each with its scheme. The rest may hold a password."""
    from urllib.request import getproxies_environment

    used = getproxies_environment()
    return {
        variable: url.partition("://")[0].lower() if "://" in url else "http"
        for kind in ("all", "https", "http")
        for variable, url in os.environ.items()
        if variable.lower() == f"{kind}_proxy" and url == used.get(kind)
    }
