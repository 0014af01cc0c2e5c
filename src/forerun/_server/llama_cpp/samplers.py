"""Reads llama.cpp's sampling fields, and its list of the samplers to use, as settings."""

from forerun._server.fields import NO_PENALTIES, Object
from forerun._server.llama_cpp.schemas import InfillRequest

# In the order in which they apply here, with the settings that turn each off.
_OFF: dict[str, Object] = {
    "penalties": NO_PENALTIES,
    "temperature": {"temperature": 1.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
}
_OTHER_NAMES = {"temp": "temperature", "nucleus": "top_p"}
# These do nothing until a field of theirs is set, which is refused.
_IDLE = {"dry", "typ_p", "typical_p", "typical", "xtc", "top_n_sigma", "adaptive_p"}
# Of two likely tokens, llama.cpp's infill sampler keeps the second if it is half as likely.
_INFILL_MIN_P = 0.5
_FRESH_SEEDS = (-1, 2**32 - 1)


def sampling_settings(body: InfillRequest, notes: list[str]) -> Object:
    given = body.sampling()
    if given.get("seed") in _FRESH_SEEDS:
        del given["seed"]
    if given.get("temperature", 0) < 0:
        given["temperature"] = 0.0
    if body.samplers is None or body.n_predict == 0:
        return given

    names = [_OTHER_NAMES.get(name, name.replace("-", "_")) for name in body.samplers]
    for sampler, off in _OFF.items():
        if sampler not in names:
            if unused := [name for name in off if given.get(name, off[name]) != off[name]]:
                notes.append(f"{unused[0]} has no effect, since samplers lacks {sampler!r}")
            given |= off
    if "infill" in names:
        given["min_p"] = max(given.get("min_p", 0), _INFILL_MIN_P)
        notes.append(f"the sampler 'infill' is approximated by min_p {_INFILL_MIN_P}")
    if unknown := [name for name in names if name not in (*_OFF, *_IDLE, "infill")]:
        notes.append(f"the unknown sampler {unknown[0]!r} is ignored")
    if [name for name in names if name in _OFF] != [name for name in _OFF if name in names]:
        notes.append(f"samplers always apply once each, in the order {', '.join(_OFF)}")
    return given
