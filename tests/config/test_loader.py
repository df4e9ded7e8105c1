import codecs
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain.config.interpolation import interpolated
from raytrain.config.trees import flatten, nest
from raytrain.config.typed import plain
from raytrain.config.uris import copies_folder
from raytrain.config.yaml_text import MAX_DEPTH, MAX_FILE_BYTES, parse_document, parse_overrides
from raytrain.errors import InputError
from raytrain.model.config import config_from
from tests.support.driving import TOY, configured
from tests.support.running import load_config
from tests.support.toy import Toy

HEAD = f"family: {TOY.with_suffix('.py')}:Toy\ntrain: {{steps: 10}}\n"


@pytest.fixture
def write(tmp_path):
    def write(text, name="config.yaml", head=HEAD):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else (head + text).encode())
        return path

    return write


def assert_refused(facts, path, *overrides):
    """The config must be refused in one line that holds all of `facts`. Returns that line."""
    with pytest.raises(InputError) as caught:
        load_config(path, overrides)
    message = str(caught.value)
    assert "\n" not in message
    assert [fact for fact in facts if fact not in message] == [], message
    return message


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-4", 1e-4), ("1E-4", 1e-4), ("1.e-4", 1e-4), ("1.0e4", 1e4), ("1e+4", 1e4), (".5", 0.5),
     (".5e1", 5.0), ("+.5", 0.5), ("2", 2.0), ("1_000", 1000.0), ("010", 10.0), ("08", 8.0)],
)  # fmt: skip
def test_a_number_is_read_however_it_is_spelt(write, text, value):
    for config in load_config(write(f"optim:\n  lr: {text}\n")), load_config(TOY, [f"optim.lr={text}"]):
        assert config.optim.lr == value
        assert type(config.optim.lr) is float


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:.17e}", "{:.17G}"]))
def test_any_printed_float_is_read_back(value, form):
    assert float(parse_overrides([f"x=[{form.format(value)}]"])["x"][0]) == value
    assert not isinstance(parse_overrides([f"x={form.format(value)}"])["x"], str)


def test_exponents_work_in_lists_and_counts_and_quotes_keep_text(write):
    config = load_config(write("ema: {decay: [9e-1]}\nseed: 1e3\nwandb: {project: '1e-4', entity: 1:30.5}"))
    assert (config.ema.decay, config.wandb.project, config.wandb.entity) == ([0.9], "1e-4", "1:30.5")
    assert repr(config.seed) == "1000"


TEXT = f"# réglages\n{HEAD}optim:  # Adam\n  lr: 3e-4  # tuned\n\n  # name: sgd\nema:\nwandb.project: é\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        f"---\n{TEXT}...\n".encode(),
        TEXT.replace("\n", " \t\n").replace("\n \t\n", "\n\n").encode(),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "utf-16-be", "markers", "trailing blanks"],
)
def test_a_file_is_read_however_it_is_saved(write, content):
    assert load_config(write(content)) == load_config(write(""), ["optim.lr=0.0003", "wandb.project=é"])


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("optim: {lrr: 1}", ["'optim.lrr'", "'optim.lr'"]),
        ("optm: {lr: 1}", ["'optm'", "'optim'"]),
        ("model: {widht: 1}", ["'model.widht'", "'model.width'"]),
        ("lr: 1", ["'lr'", "'optim.lr'"]),
        ("optim: {warmup: 1}", ["'optim.warmup'", "'optim.schedule.warmup'"]),
        ("optim: {models: {head: {lrr: 1}}}", ["'optim.models.head.lrr'", "'optim.models.head.lr'"]),
        ("seed: 1\nseed: 2", ["config.yaml", "line 4", "duplicate", "seed"]),
        ("optim: {lr: 1, lr: 2}", ["line 3", "duplicate", "lr"]),
        ("optim: {<<: {lr: 1, lr: 2}}", ["line 3", "duplicate", "lr"]),
        ("optim: {lr: 1}\noptim.lr: 2", ["config.yaml", "duplicate", "optim.lr"]),
        ("optim: {lr: '1e-4'}", ["optim.lr", "number", "'1e-4'"]),
        ("optim:\n  lr: 0,001", ["optim.lr", "number", "'0,001'"]),
        ("optim: {lr: true}", ["optim.lr", "number", "True"]),
        ("optim: {lr: .nan}", ["optim.lr", "finite", "nan"]),
        ("optim: {lr: 1" + "0" * 400 + "}", ["optim.lr", "finite"]),
        ("optim: {clip_norm: None}", ["optim.clip_norm", "'None'", "null"]),
        ("scaling: {compression: none}", ["scaling.compression", "'none'", "null"]),
        ("optim: {betas: [0.9]}", ["optim.betas", "2", "[0.9]"]),
        ("optim: 3", ["optim", "section", "3"]),
        ("wandb: {project: 2024}", ["wandb.project", "2024", "quotes"]),
        ("seed: 1.5", ["seed", "whole", "1.5"]),
        ("seed: '3'", ["seed", "whole", "'3'"]),
        ("train.compile: 1", ["train.compile", "true", "1"]),
        ("train.capture: 1", ["train.capture", "auto", "1"]),
        ("seed: !!int many", ["config.yaml", "'many'"]),
        ("ema: {decay: 1}", ["ema.decay", "0", "1.0"]),
        ("optim:\n\u00a0\u00a0lr: 1", ["line 4", "no-break"]),
        ("seed:\u00a01", ["line 3", "no-break"]),
        ("```", ["line 3", "Markdown"]),
        ("seed: 1\x1b", ["config.yaml", "0x1b"]),
        ("optim:\n\tlr: 1", ["line 4", "tabs"]),
        ("optim: {lr: 1\nseed: 1", ["config.yaml", "line 4"]),
        ("---\nseed: 1", ["line 3", "single document"]),
        ("seed: !!python/name:os.getcwd", ["line 3", "constructor", "os.getcwd"]),
        ("seed: &a [*a]", ["line 3", "recursive"]),
        ("optim: &a {options: {x: *a}}", ["line 3", "recursive"]),
        ("seed: ${optim.lrr}", ["seed: ", "'optim.lrr'", "'optim.lr'"]),
        ("seed: ${seed}", ["seed: ", "Recursive"]),
        ("optim: {x: '${ema}'}\nema: {x: '${optim}'}", ["${...}", "itself"]),
        ("seed: ${optim", ["seed: "]),
        ("extends: [a, b]", ["config.yaml", "extends", "['a', 'b']"]),
        ("extends: config.yaml", ["config.yaml", "extends", "itself"]),
        ("extends: difusion", ["difusion", "'diffusion'"]),
        ("defaults: [base]", ["config.yaml", "'defaults'", "Hydra"]),
    ],
    ids=lambda text: text[:30] if isinstance(text, str) else "",
)
def test_a_mistake_is_refused_in_one_line_that_names_it(write, text, facts):
    assert_refused(facts, write(text))


def test_a_file_that_is_no_config_is_refused(write, tmp_path):
    assert_refused(["config.yaml", "nothing"], write(b"# to come\n"))
    assert_refused(["config.yaml", "key: value", "['a']"], write(b"- a\n"))
    assert_refused(["config.yaml", "line 3", "UTF-8"], write(f"{HEAD}# é".encode("latin-1")))
    assert_refused([str(tmp_path), "no such file"], tmp_path)
    assert_refused(["'family'", "missing"], write(b"seed: 1"))


def test_the_limits_are_enforced_and_leave_room(write):
    assert_refused(["config.yaml", "1,000,000 bytes"], write("#" * MAX_FILE_BYTES))
    assert_refused(["config.yaml", f"{MAX_DEPTH} levels"], write("seed: " + "[" * 60 + "]" * 60))
    assert_refused(["config.yaml", "nest"], write("seed: " + "[" * 50_000))
    steps = list(range(20_000))
    assert load_config(write(f"model: {{nan_loss_at: {steps}}}")).model.nan_loss_at == steps


def test_a_reference_may_give_a_list(write):
    text = "model: {nan_loss_at: [1, 2], inf_loss_at: '${.nan_loss_at}'}"
    assert load_config(write(text)).model.inf_loss_at == [1, 2]


def test_a_reference_may_be_nested_or_lead_through_another():
    values = {"size": "small", "alias": "${presets}", "presets.small.width": 39}
    values |= {"nested": "${presets.${size}.width}", "aliased": "${alias.small.width}"}
    resolved = interpolated(values, {})
    assert (resolved["nested"], resolved["aliased"]) == (39, 39)


def test_words_are_switches_and_dates_are_text():
    values = parse_document(b"a: [yes, on, True, no, off, 2024-01-31]", "file")["a"]
    assert values == [True, True, True, False, False, "2024-01-31"]


def test_a_key_that_overrides_a_merged_one_is_no_duplicate():
    text = b"{a: {<<: &b {<<: {lr: 1}, lr: 2}}, c: *b}"
    assert parse_document(text, "file") == {"a": {"lr": 2}, "c": {"lr": 2}}


def test_each_of_several_merge_keys_counts():
    text = b"{a: &a {lr: 1}, b: &b {eps: 2}, c: {<<: *a, <<: *b}, d: {<<: [*a, *b], lr: 3}}"
    assert [parse_document(text, "file")[name] for name in "cd"] == [{"lr": 1, "eps": 2}, {"lr": 3, "eps": 2}]


def test_a_hint_is_given_only_where_it_helps():
    assert "quotes" not in assert_refused(["data.cache", "path", "True"], TOY, "data.cache=true")
    assert "null" not in assert_refused(["optim.lr", "number", "'none'"], TOY, "optim.lr=none")


class ByClass(Toy):
    @dataclass
    class Config:
        weights: dict[int, float] = field(default_factory=lambda: {3: 0.5})
        levels: dict[float, str] = field(default_factory=dict)


def test_whole_numbers_stay_numbers_as_the_keys_of_a_dict():
    assert config_from(plain(configured(family=ByClass))).model.weights == {3: 0.5}
    assert configured("model.weights={1: 2, -1: 4}", family=ByClass).model.weights == {1: 2.0, -1: 4.0}
    with pytest.raises(InputError, match=r"model\.weights.*whole.*'cat'"):
        configured("model.weights.cat=1", family=ByClass)
    with pytest.raises(InputError, match=r"keys.*model\.levels.*text"):
        configured("model.levels={1: high}", family=ByClass)


@pytest.mark.parametrize("empty", ["{}", "null"])
def test_a_dict_that_was_emptied_does_not_return_to_its_default(empty):
    config = configured(
        "model.weights={1: 2}", f"model.weights={empty}", "seed=${train.steps}", family=ByClass
    )
    assert config.model.weights == config_from(plain(config)).model.weights == {}
    assert config_from(plain(config), {"model.weights.4": 1}).model.weights == {4: 1.0}


def test_anchors_and_merges_work(write):
    text = "optim:\n  models:\n    body: &slow {lr: 1e-5, eps: 1e-6}\n    head: {<<: *slow, lr: 1e-2}"
    assert load_config(write(text)).optim.models["head"] == {"lr": 1e-2, "eps": 1e-6}


def test_interpolation_follows_overrides_and_reaches_defaults(write, monkeypatch):
    monkeypatch.setenv("TEAM", "vision")
    path = write(
        "model:\n  items: ${train.batch_size}\noptim:\n  eps: ${.lr}\n"
        "wandb:\n  project: w${model.width}-s${seed}\n  entity: ${oc.env:TEAM}\n  tags: ['\\${kept}']"
    )
    config = load_config(path, ["optim.lr=1e-5", "seed=4"])
    assert (config.model.items, config.optim.eps) == (32, 1e-5)
    assert (config.wandb.project, config.wandb.entity, config.wandb.tags) == ("w8-s4", "vision", ["${kept}"])
    assert config_from(plain(config)) == config


def test_a_config_changes_only_what_it_names_of_the_one_it_extends(write):
    write("optim: {lr: 0.5, name: sgd, clip_norm: 1, eps: '${.lr}'}\nema: {decay: [0.5, 0.9]}", "base/a.yaml")
    write("extends: a.yaml\nema: {decay: [0.7]}", "base/b.yaml", head="")
    text = "extends: base/b.yaml\noptim: {lr: 0.25, clip_norm: null}\ntrain: {epochs: 2}\nema:\n"
    config = load_config(write(text, head=""))
    optim = config.optim
    assert (optim.lr, optim.name, optim.clip_norm, optim.eps) == (0.25, "sgd", None, 0.25)
    assert (config.ema.decay, config.train.steps, config.train.epochs) == ([0.7], None, 2)


def test_an_empty_heading_does_not_silently_drop_what_is_inherited(write):
    write("optim: {schedule: {name: cosine}}", "base.yaml")
    path = write("extends: base.yaml\noptim:\n  schedule:\n    # warmup: 5\n", head="")
    assert_refused(["config.yaml", "optim.schedule", "empty", "base.yaml"], path)


def test_a_path_is_relative_to_where_it_was_written(write, tmp_path, monkeypatch):
    write("data: {path: x.npy, cache: ~/cache}", "base/a.yaml")
    path = write("extends: base/a.yaml\ntrain: {init_from: ../model}", head="")
    monkeypatch.chdir(TOY.parent)
    config = load_config(path)
    assert config.data.path == tmp_path / "base/x.npy"
    assert config.data.cache == Path.home().resolve() / "cache"
    assert config.train.init_from == tmp_path.parent / "model"
    assert load_config(path, ["data.path=take #2.npy"]).data.path == TOY.parent / "take #2.npy"
    assert load_config(path, ["data.path=file:///a%20b/x.npy"]).data.path == Path("/a b/x.npy")


@pytest.mark.parametrize(
    "uri", ["s3://bucket", "gs://b/a%20b/x.npy", "hdfs:///x/y", "s3://b/x?endpoint_override=h:1&scheme=http"]
)
def test_a_uri_is_stored_as_it_was_written_and_read_from_a_local_path(uri):
    config = load_config(TOY, [f"data.path={uri}"])
    assert config.data.path.is_relative_to(copies_folder())
    assert plain(config)["data"]["path"] == uri


def test_a_uri_with_credentials_or_a_way_out_is_refused():
    assert "secret" not in assert_refused(["credentials"], TOY, "data.path=s3://me:secret@bucket/x.npy")
    assert_refused(["'..'", "s3://bucket/../../x.npy"], TOY, "data.path=s3://bucket/../../x.npy")


def test_overrides_take_lists_sections_and_null():
    config = load_config(TOY, ["optim={name: sgd}", "ema.decay=null", "wandb.tags=[a,b=c]", "train.epochs=2"])
    assert (config.optim.name, config.optim.lr, config.ema.decays) == ("sgd", 0.01, [])
    assert (config.wandb.tags, config.train.steps) == (["a", "b=c"], None)


@pytest.mark.parametrize(
    ("overrides", "facts"),
    [
        (["optim.lr"], ["KEY=VALUE", "'optim.lr'"]),
        (["=1"], ["KEY=VALUE", "'=1'"]),
        (["seed=1", "seed=2"], ["'seed'", "twice"]),
        (["optim.lr="], ["optim.lr", "number", "None"]),
        (["optim.lr.x=1"], ["optim.lr", "number", "{'x': 1}"]),
        (["ema.decay=[0.9,"], ["ema.decay=[0.9,"]),
        (["train.steps=1", "train.epochs=1"], ["train.steps", "train.epochs"]),
    ],
)
def test_a_bad_override_is_refused(overrides, facts):
    assert_refused(facts, TOY, *overrides)


NAMES = st.text("abc", min_size=1, max_size=2)
TREES = st.recursive(st.integers(), lambda inner: st.dictionaries(NAMES, inner, min_size=1), max_leaves=8)


@settings(max_examples=20)
@given(st.dictionaries(NAMES, TREES, max_size=3))
def test_nesting_undoes_flattening(tree):
    assert nest(flatten(tree)) == tree


def test_nesting_leaves_its_argument_alone():
    flat = {"model.weights": {}, "model.weights.a": 1}
    assert nest(flat) == {"model": {"weights": {"a": 1}}}
    assert flat["model.weights"] == {}


def test_all_unknown_keys_are_named_at_once():
    facts = ["'optim.lrr'", "'trian'", "'model.widht'", "'data.pth'"]
    assert_refused(facts, TOY, "optim.lrr=1", "trian.steps=1", "model.widht=2", "data.pth=x")


def test_an_element_of_a_list_is_set_in_a_given_list_and_in_a_default():
    config = load_config(TOY, ["model.nan_loss_at=[1,2]", "model.nan_loss_at.1=5", "optim.betas.0=0.5"])
    assert (config.model.nan_loss_at, config.optim.betas) == ([1, 5], (0.5, 0.999))


def test_the_optimizers_name_has_any_letter_case():
    assert load_config(TOY, ["optim.name=AdamW"]) == load_config(TOY)
