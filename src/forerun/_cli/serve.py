"""`forerun serve`"""

import argparse
import math
import os
import re
from typing import TYPE_CHECKING, Any

from forerun import SettingError
from forerun._cli.adapters import names_of, require_loaded
from forerun._cli.config import read_config
from forerun._cli.flags import add_model_flags, add_setting_flags, options_from, settings_from
from forerun._cli.terminal import say
from forerun._machine import usable_memory
from forerun._settings.durations import parse_duration
from forerun._settings.fields import whole
from forerun._settings.layers import overridden
from forerun._settings.options import DEFAULT_MODEL, NO_HEAD, SOURCE_OPTIONS, parse_bytes

if TYPE_CHECKING:
    from forerun._server.offering import ModelSpec

KEY_VARIABLE = "FORERUN_API_KEY"
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
# They change the layout of an answer, so only the client that reads it may ask for them.
_PER_REQUEST = ("logprobs", "tools", "tool_choice", "parallel_tool_calls", "suffix")
_KEEP_SECONDS = 300.0  # with several models
_MEMORY_SHARE = 0.8  # the rest is for the system and other programs
_HOST = re.compile(
    r"\[([0-9a-f:.]+)\](?::\d+)?|([0-9a-f]*:[0-9a-f:.]*:[0-9a-f:.]*)|([\w*.-]+?)\.?(?::\d+)?"
)
_ORIGIN = re.compile(r"(\*|null|[a-z*][a-z0-9+.*-]*://[^/\s]*)/?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    parser.epilog = "Settings given here are defaults, which a request's own fields override."
    add = parser.add_argument
    add("--host", default=DEFAULT_HOST, help="the address to listen on (default: %(default)s)")
    add(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        help="0 takes any free port (default: %(default)s)",
    )
    add("--api-key", metavar="KEY", help=f"require this of clients (default: ${KEY_VARIABLE})")
    add("--open", action="store_true", help="open the chat page in a browser")
    add("--all", action="store_true", help="offer every model on this machine")
    add(
        "--keep-alive",
        type=_seconds,
        metavar="TIME",
        help="unload a model after this idle time, such as 90s, 10m or -1 for never "
        "(default: 5m with several models, else never)",
    )
    add(
        "--max-memory",
        type=_size,
        metavar="SIZE",
        help="unload models to keep them within this, such as 12G (default: 80%% of the memory)",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        type=_host,
        metavar="NAME",
        help="also answer to this host name; may be repeated, and may hold a *",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        type=_origin,
        metavar="ORIGIN",
        help="let pages from this origin in, such as http://localhost:3000; likewise",
    )
    add("--log-prompts", action="store_true", help="log each prompt as the model gets it")
    add_model_flags(parser, several=True)
    add_setting_flags(parser, without=_PER_REQUEST)


def run(arguments: argparse.Namespace) -> int:
    options, settings, key = options_from(arguments), settings_from(arguments), api_key(arguments)
    port = whole(0, 65535).check("--port", arguments.port)

    from forerun._cli.serving import Serving  # FastAPI is slow to import
    from forerun._server.listening import Address

    asked, presets = _specs(arguments, options, settings)
    address = Address.resolve(arguments.host, port)
    if address.exposed and not key:
        say(
            f"warning: listening on {arguments.host} with no API key, so anyone who can reach "
            f"this machine can use the model; set --api-key or {KEY_VARIABLE}"
        )
    if "*" in arguments.allow_origin and not key:
        say(f"warning: any web site can use the model; set --api-key or {KEY_VARIABLE}")
    keep_seconds = arguments.keep_alive
    if keep_seconds is None:
        keep_seconds = _KEEP_SECONDS if arguments.all or len(asked) > 1 else math.inf
    serving = Serving(
        asked=asked,
        presets=presets,
        others=(options, settings) if arguments.all else None,
        memory_bytes=arguments.max_memory or int(_MEMORY_SHARE * usable_memory()),
        keep_seconds=keep_seconds,
        log_prompts=arguments.log_prompts,
        open_page=arguments.open,
    )
    with address.bind() as bound:
        return serving.run(bound, address.access(key, arguments.allow_host, arguments.allow_origin))


def _specs(
    arguments: argparse.Namespace, options: dict[str, Any], settings: dict[str, Any]
) -> tuple[list["ModelSpec"], list["ModelSpec"]]:
    """The models that were asked for, and the other presets."""
    from forerun._server.offering import ModelSpec

    config = read_config()
    default = config.model or (None if arguments.all else DEFAULT_MODEL)
    names = list(dict.fromkeys(arguments.model or filter(None, [default])))
    own = [name for name in (*SOURCE_OPTIONS, "lora") if options.get(name) not in (None, NO_HEAD)]
    several = arguments.all or len(names) > 1
    own += ["use_lora"] * ("lora" in settings)
    if own and several:
        raise SettingError(
            f"--{own[0].replace('_', '-')} suits only one model; to serve it beside others, put it "
            "in a preset"
        )
    shared = {name: value for name, value in options.items() if name not in own}
    shared_settings = {name: value for name, value in settings.items() if name != "lora"}

    def spec(name: str) -> ModelSpec:
        if not (preset := config.presets.get(name)):
            for_all = frozenset(options if several else ())
            return ModelSpec(source=name, options=options, settings=settings, shared=for_all)
        if unfit := [setting for setting in _PER_REQUEST if setting in preset.settings]:
            listed = ", ".join(unfit)
            say(f"note: the preset {name} is served without {listed}, which only a request sets")
        its = {k: v for k, v in preset.settings.items() if k not in _PER_REQUEST}
        is_named = name in names
        if is_named and "lora" in options and its.get("lora") not in names_of(options["lora"]):
            its.pop("lora", None)  # the choice goes with the adapters that it was for
        # Flags override a preset that the same command names, and only fill the gaps of others.
        return ModelSpec(
            name=name,
            source=preset.source,
            system=preset.system,
            options=preset.options | options if is_named else shared | preset.options,
            settings=overridden(its, settings) if is_named else overridden(shared_settings, its),
            shared=frozenset(
                shared.keys() - preset.options.keys() if several or not is_named else ()
            ),
        )

    asked = list(map(spec, names))
    if "lora" in settings:
        require_loaded(settings["lora"], asked[0].options.get("lora"))
    return asked, [spec(n) for n in config.presets if n not in names]


def api_key(arguments: argparse.Namespace) -> str | None:
    key: str | None = arguments.api_key
    if key is None:
        key = os.environ.get(KEY_VARIABLE) or None
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise SettingError("the API key must be one or more visible ASCII characters, no spaces")
    return key


def _seconds(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _size(text: str) -> int:
    try:
        return whole(1).convert(parse_bytes(text))  # type: ignore[no-any-return]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a size such as 12G, not {text!r}") from None


def _host(text: str) -> str:
    if not (match := _HOST.fullmatch(text.lower())):
        raise argparse.ArgumentTypeError(f"must be a name such as llm.example.org, not {text!r}")
    return next(filter(None, match.groups()))


def _origin(text: str) -> str:
    if not (match := _ORIGIN.fullmatch(text.lower())):
        raise argparse.ArgumentTypeError(
            f"must be a scheme and a host, such as http://localhost:3000, not {text!r}"
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", match[1])  # as browsers send it
