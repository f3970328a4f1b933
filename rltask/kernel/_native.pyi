from rltask.kernel.fallback import *  # noqa: F403
