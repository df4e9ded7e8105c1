"""Parts of `train` that run in this process, for tests that need no forked trial."""

from unittest import mock

import pytest

from raytrain.config.yaml_text import parse_overrides
from raytrain.model import user_modules
from raytrain.model.build import build_family, dump_weights, load_weights
from raytrain.model.folder import Model, unscored_summary, write_model
from raytrain.model.input_spec import infer_input_spec
from raytrain.model.scoring import objective_of
from raytrain.storage.folder import Folder
from tests.support.driving import TOY, finish, trained
from tests.support.running import trainable_of


def preflight(*overrides, config=TOY):
    """Runs the checks that come before any training."""
    return trainable_of(config, parse_overrides(overrides)).preflight()


def model_folder(out, config, weights=None):
    """Writes a model folder with a result's `weights`, or else with those after one step."""
    trainer = trained(config, steps=0 if weights else 1)
    train = trainer.data["train"]
    family = build_family(config, train)
    load_weights(family, [weights.content if weights else dump_weights(trainer.state.family)], "the test")
    summary = unscored_summary(objective_of(config, family), trainer.state.parameter_count)
    summary["internal"] = {"stand_in": infer_input_spec(config, family, train)}
    write_model(Folder(out), Model(config, family, summary))
    return out


def globals_unwatched():
    """Each checkpoint would otherwise search the globals of every test module that has defined a family."""
    return mock.patch.object(user_modules, "loaded", list)


@pytest.fixture(scope="module", autouse=True)
def no_state_in_globals():
    with globals_unwatched():
        yield


def finish_all(configs, ranks):
    with globals_unwatched():
        return {name: finish(config, ranks=ranks) for name, config in configs.items()}
