"""Firefox, driven through its own Marionette protocol."""

import contextlib
import json
import os
import subprocess

from support.browser import browser_path
from support.engine import wait_until

# Marionette's own settings turn off updates, telemetry and the other services. With these, Firefox
# also resolves no name and uses no proxy, so it can reach only an address that it is given.
_PREFERENCES = {
    "marionette.port": 0,  # any free one, which it writes into the profile
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.update.enabled": False,
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "media.gmp-manager.updateEnabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}
_ENVIRONMENT = {"MOZ_CRASHREPORTER_DISABLE": "1", "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}


@contextlib.contextmanager
def firefox(profile):
    """A Marionette session. `profile` is an empty folder."""
    path = browser_path("firefox-esr", "firefox")
    from marionette_driver.geckoinstance import DesktopInstance
    from marionette_driver.marionette import Marionette

    preferences = DesktopInstance.required_prefs | DesktopInstance.desktop_prefs | _PREFERENCES
    lines = [f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in preferences.items()]
    (profile / "user.js").write_text("".join(lines).replace("%(server)s", "dummy.invalid"))
    command = [path, "--headless", "--marionette", "--no-remote", "--profile", profile]
    environment = os.environ | _ENVIRONMENT | {"HOME": str(profile)}
    port = profile / "MarionetteActivePort"
    with subprocess.Popen(command, env=environment) as process:
        try:
            wait_until(lambda: port.exists() and port.read_text(), seconds=120)
            session = Marionette("127.0.0.1", port=int(port.read_text()))
            session.start_session()
            session.timeout.implicit = 30
            try:
                yield session
            finally:
                session.delete_session()
        finally:
            process.kill()
