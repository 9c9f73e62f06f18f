"""Your own images or table: a flow that suits them, and `improve`. See docs/data.md.

mmjax --config=custom --config.data.source=PATH
"""

from ml_collections import ConfigDict

from mmjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(max_side=32, validation_fraction=0.2, transform_columns=True)
    config.batch_size = 250
    config.flow.update(train_steps=4_000, checkpoint_every=500)
    # "auto" and 0 are chosen to suit the data.
    config.flow.update(coupling="auto", batch_size=0, learning_rate=0.0)
    config.flow.net.update(kind="auto", width=0, depth=0, fold=0)
    config.correctors = ()
    config.improve.update(budget=8.0, count=5_000)
    config.evaluation.update(count=2_000, solvers=())
    return config
