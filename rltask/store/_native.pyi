from rltask.store.twin import attach as attach
from rltask.store.twin import gather as gather
from rltask.store.twin import locate as locate
