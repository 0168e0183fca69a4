"""What must be in place before a run with `run.trackers` starts. It imports no client, which would take seconds."""

import os
from importlib.util import find_spec

from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from mome_data.network import holds_credentials


def require_trackers(settings: Settings) -> None:
    """Refuse a tracker that could never be reached. Whether its server is up is not asked."""
    trackers = settings.run.trackers
    for name in trackers:
        spec = find_spec(name)
        # A mere folder of that name, such as W&B leaves in the working folder, has no origin.
        if spec is None or spec.origin is None:
            raise SettingsError(
                f"run.trackers={name} needs its client. In the project's folder, run `pip install -e '.[{name}]'`."
            )
    if "mlflow" in trackers and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise SettingsError(
            "run.trackers=mlflow needs the server's address, such as `export MLFLOW_TRACKING_URI=http://HOST:5000`."
        )
    if "wandb" in trackers and holds_credentials(os.environ.get("WANDB_BASE_URL", "")):
        raise SettingsError(
            "run.trackers=wandb: WANDB_BASE_URL holds credentials, which W&B would write into its logs. "
            "Take them out, and set WANDB_API_KEY."
        )
