from rltask.store.twin import *  # noqa: F403
