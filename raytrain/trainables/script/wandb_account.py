"""Whether a script's own W&B runs go online. Asking wandb itself would cost each trial its import."""

import configparser
import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from raytrain.trainables.script.wandb_calls import OFFLINE_VARIABLE

OFFLINE = {"WANDB_MODE": "offline", OFFLINE_VARIABLE: "1"}


def offline_variables(project: Path) -> dict[str, str]:
    """Empty for a user who is logged in, and has not turned W&B off by a variable or by `wandb offline`."""
    settings = configparser.ConfigParser(interpolation=None)
    home = Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb")).expanduser()
    folders = [
        home,
        project / "wandb",
        project / ".wandb",
        Path(os.environ.get("WANDB_DIR", project), "wandb"),
    ]
    with suppress(configparser.Error, ValueError):
        settings.read(folder / "settings" for folder in folders)

    def setting(name: str, default: str = "") -> str:
        return os.environ.get(f"WANDB_{name.upper()}") or settings.get("default", name, fallback=default)

    is_off = setting("mode") in ("offline", "dryrun", "disabled") or setting("disabled").lower() == "true"
    has_key = setting("api_key") or setting("identity_token_file")
    if not is_off and (has_key or _is_in_netrc(setting("base_url", "https://api.wandb.ai"))):
        return {}
    return OFFLINE


def _is_in_netrc(url: str) -> bool:
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        hosts = netrc.netrc(str(Path(os.environ.get("NETRC", "~/.netrc")).expanduser())).hosts
        return urlsplit(url).netloc in hosts or urlsplit(url).hostname in hosts
    return False
