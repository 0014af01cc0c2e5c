"""`forerun serve`"""

import argparse
import gc
import os
import re
import threading
import webbrowser

from forerun import SettingError
from forerun._api.model import runtime_of
from forerun._cli.flags import add_model_flags, add_setting_flags, load_model, settings_from
from forerun._cli.report import counted, describe
from forerun._cli.terminal import say
from forerun._server import limits
from forerun._settings.fields import whole

_KEY_VARIABLE = "FORERUN_API_KEY"
# They change the layout of an answer, so only the client that reads it may ask for them.
_PER_REQUEST = ("logprobs", "tools", "tool_choice", "parallel_tool_calls")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    parser.epilog = "Settings given here are defaults, which a request's own fields override."
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"require this of clients (default: ${_KEY_VARIABLE})")
    add("--open", action="store_true", help="open the chat page in a browser")
    add_model_flags(parser)
    add_setting_flags(parser, without=_PER_REQUEST)


def run(arguments: argparse.Namespace) -> int:
    defaults, key = settings_from(arguments), _api_key(arguments)
    port = whole(0, 65535).check("--port", arguments.port)

    from forerun._server.dialects import DIALECTS  # FastAPI is slow to import
    from forerun._server.listening import Address, Server, url_of
    from forerun._server.service import Service

    address = Address.resolve(arguments.host, port)
    if address.exposed and not key:
        say(
            f"warning: listening on {arguments.host} with no API key, so anyone who can reach "
            f"this machine can use the model; set --api-key or {_KEY_VARIABLE}"
        )
    with address.bind() as bound, load_model(arguments) as model:
        service, url = Service(model, defaults, DIALECTS), url_of(bound)

        def ready() -> None:
            gc.freeze()  # or parsing a large body sets off scans of all that was imported
            for note in model.info.notes:
                say(f"note: {note}")
            if runtime_of(model).chat_template is None:
                say("note: the model has no usable chat template; use /v1/completions, not chat")
            say(f"Serving {service.model.name} ({describe(model.info)}) at {url}")
            if arguments.open:
                threading.Thread(target=_open_page, args=[url], daemon=True).start()

        def draining(requests: int) -> None:
            say(
                f"Waiting up to {limits.SHUTDOWN_SECONDS:g} s for {counted(requests, 'request')}; "
                "Ctrl-C stops at once"
            )

        server = Server(service, address.access(key), ready, draining)
        server.run([bound])
    return 130 if server.interrupted else 0


def _api_key(arguments: argparse.Namespace) -> str | None:
    key: str | None = arguments.api_key
    if key is None:
        key = os.environ.get(_KEY_VARIABLE) or None
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise SettingError("the API key must be one or more visible ASCII characters, no spaces")
    return key


def _open_page(url: str) -> None:
    if not webbrowser.open(url):
        say("note: no browser could be opened; go to the address above")
