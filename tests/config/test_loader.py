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


def refusal(path, *overrides):
    with pytest.raises(InputError) as caught:
        load_config(path, overrides)
    assert "\n" not in str(caught.value)
    return str(caught.value)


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
    ("text", "expected"),
    [
        ("optim: {lrr: 1}", "unknown key 'optim.lrr': did you mean 'optim.lr'?"),
        ("optm: {lr: 1}", "did you mean 'optim'?"),
        ("model: {widht: 1}", "did you mean 'model.width'?"),
        ("lr: 1", "unknown key 'lr': did you mean 'optim.lr'?"),
        ("optim: {warmup: 1}", "did you mean 'optim.schedule.warmup'?"),
        ("optim: {models: {head: {lrr: 1}}}", "did you mean 'optim.models.head.lr'?"),
        ("seed: 1\nseed: 2", "line 4: found duplicate key seed"),
        ("optim: {lr: 1, lr: 2}", "duplicate key lr"),
        ("optim: {lr: 1}\noptim.lr: 2", "duplicate key optim.lr"),
        ("optim: {lr: '1e-4'}", "optim.lr must be a number, got '1e-4'"),
        ("optim:\n  lr: 0,001", "optim.lr must be a number, got '0,001'"),
        ("optim: {lr: true}", "optim.lr must be a number"),
        ("optim: {lr: .nan}", "optim.lr must be finite"),
        ("optim: {lr: 1" + "0" * 400 + "}", "optim.lr must be finite"),
        ("optim: {clip_norm: None}", "to leave it unset, write null"),
        ("scaling: {compression: none}", "to leave it unset, write null"),
        ("optim: {betas: [0.9]}", "optim.betas must have 2 values"),
        ("optim: 3", "optim must be a section of keys"),
        ("wandb: {project: 2024}", "wandb.project must be text, got 2024: put it in quotes"),
        ("seed: 1.5", "seed must be a whole number"),
        ("seed: !!int many", "config.yaml: invalid literal"),
        ("ema: {decay: 1}", "ema.decay must be at least 0 and below 1"),
        ("optim:\n\u00a0\u00a0lr: 1", "line 4: found a no-break"),
        ("seed:\u00a01", "line 3: found a no-break"),
        ("```", "line 3: found character that cannot start any token (remove Markdown's"),
        ("seed: 1\x1b", "found the control character 0x1b"),
        ("optim:\n\tlr: 1", "indented with spaces, not tabs"),
        ("optim: {lr: 1\nseed: 1", "config.yaml, line 4"),
        ("---\nseed: 1", "expected a single document"),
        ("seed: !!python/name:os.getcwd", "line 3: could not determine a constructor"),
        ("seed: ${optim.lrr}", "seed: Interpolation key 'optim.lrr' not found: did you mean 'optim.lr'?"),
        ("seed: ${seed}", "seed: Recursive interpolation"),
        ("optim: {x: '${ema}'}\nema: {x: '${optim}'}", "makes a section or a list contain itself"),
        ("seed: ${optim", "seed: "),
        ("extends: [a, b]", "`extends` must name one config"),
        ("extends: config.yaml", "config.yaml extends itself"),
        ("extends: difusion", "did you mean 'diffusion'?"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_refused_in_one_line_that_names_it(write, text, expected):
    assert expected in refusal(write(text))


def test_a_file_that_is_no_config_is_refused(write, tmp_path):
    assert "found nothing" in refusal(write(b"# to come\n"))
    assert "expected `key: value` lines" in refusal(write(b"- a\n"))
    assert "line 3: not UTF-8" in refusal(write(f"{HEAD}# é".encode("latin-1")))
    assert "no such file" in refusal(tmp_path)
    assert "'family' is missing" in refusal(write(b"seed: 1"))


def test_the_limits_are_enforced_and_leave_room(write):
    assert "limit of 1,000,000 bytes" in refusal(write("#" * MAX_FILE_BYTES))
    assert f"limit of {MAX_DEPTH} levels" in refusal(write("seed: " + "[" * 60 + "]" * 60))
    assert "config.yaml" in refusal(write("seed: " + "[" * 50_000))
    aliases = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    assert "limit of 100,000 nodes" in refusal(write(aliases))
    assert "recursive aliases" in refusal(write("seed: &a [*a]"))
    assert (
        load_config(write(f"model: {{nan_loss_at: {list(range(20_000))}}}")).model.nan_loss_at[-1] == 19_999
    )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "doubled",
    [
        "${a#}${a#}",
        "['${a#}', '${a#}']",
        "${${n#}}${${n#}}",
        r"\\${a#}\\${a#}",
        "['${a#[-1]}${a#[-1]}']",
        "${oc.select:a#}${oc.select:a#}",
    ],
)
def test_interpolation_that_keeps_doubling_is_refused(write, doubled, order):
    lines = ["a0: [text]" if "[-1]" in doubled else "a0: text", *(f"n{n}: a{n}" for n in range(24))]
    lines += [f"a{n + 1}: {doubled.replace('#', str(n))}" for n in range(24)]
    assert "limit of 100,000 values or 1,000,000 characters" in refusal(write("\n".join(lines[::order])))


def test_the_limit_on_interpolation_leaves_room(write):
    text = f"model: {{nan_loss_at: {list(range(5_000))}, inf_loss_at: '${{.nan_loss_at}}'}}"
    assert load_config(write(text)).model.inf_loss_at == list(range(5_000))


def test_looking_up_one_value_of_a_large_section_repeats_only_that():
    values = {"size": "small", "alias": "${presets}", "presets.large": list(range(9_000))}
    values |= {f"presets.small.k{n}": n for n in range(40)}
    values |= {f"nested{n}": f"${{presets.${{size}}.k{n}}}" for n in range(40)}
    values |= {f"aliased{n}": f"${{alias.small.k{n}}}" for n in range(40)}
    resolved = interpolated(values, {})
    assert (resolved["nested39"], resolved["aliased39"]) == (39, 39)


def test_each_of_several_merge_keys_counts():
    text = b"{a: &a {lr: 1}, b: &b {eps: 2}, c: {<<: *a, <<: *b}, d: {<<: [*a, *b], lr: 3}}"
    assert [parse_document(text, "file")[name] for name in "cd"] == [{"lr": 1, "eps": 2}, {"lr": 3, "eps": 2}]


def test_a_hint_is_given_only_where_it_helps():
    assert refusal(TOY, "data.cache=true") == "data.cache must be a path, got True"
    assert refusal(TOY, "optim.lr=none") == "optim.lr must be a number, got 'none'"


class ByClass(Toy):
    @dataclass
    class Config:
        weights: dict[int, float] = field(default_factory=lambda: {3: 0.5})
        levels: dict[float, str] = field(default_factory=dict)


def test_whole_numbers_stay_numbers_as_the_keys_of_a_dict():
    assert config_from(plain(configured(family=ByClass))).model.weights == {3: 0.5}
    assert configured("model.weights={1: 2, -1: 4}", family=ByClass).model.weights == {1: 2.0, -1: 4.0}
    with pytest.raises(InputError, match=r"keys of model\.weights must be whole numbers, got 'cat'"):
        configured("model.weights.cat=1", family=ByClass)
    with pytest.raises(InputError, match=r"keys of model\.levels can only be text or whole numbers"):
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
    assert "optim.schedule is empty" in refusal(path)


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
    assert "secret" not in (message := refusal(TOY, "data.path=s3://me:secret@bucket/x.npy"))
    assert "found credentials" in message
    assert "cannot have '..'" in refusal(TOY, "data.path=s3://bucket/../../x.npy")


def test_overrides_take_lists_sections_and_null():
    config = load_config(TOY, ["optim={name: sgd}", "ema.decay=null", "wandb.tags=[a,b=c]", "train.epochs=2"])
    assert (config.optim.name, config.optim.lr, config.ema.decays) == ("sgd", 0.01, [])
    assert (config.wandb.tags, config.train.steps) == (["a", "b=c"], None)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["optim.lr"], "expected KEY=VALUE"),
        (["=1"], "expected KEY=VALUE"),
        (["seed=1", "seed=2"], "'seed' is given twice"),
        (["optim.lr="], "optim.lr must be a number, got None"),
        (["optim.lr.x=1"], "optim.lr must be a number"),
        (["ema.decay=[0.9,"], "ema.decay=[0.9,"),
        (["train.steps=1", "train.epochs=1"], "set one of train.steps and train.epochs"),
    ],
)
def test_a_bad_override_is_refused(overrides, expected):
    assert expected in refusal(TOY, *overrides)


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
    with pytest.raises(InputError) as caught:
        load_config(TOY, ["optim.lrr=1", "trian.steps=1", "model.widht=2", "data.pth=x"])
    assert all(
        f"unknown key '{key}'" in str(caught.value)
        for key in ("optim.lrr", "trian", "model.widht", "data.pth")
    )


def test_an_element_of_a_list_is_set_in_a_given_list_and_in_a_default():
    config = load_config(TOY, ["model.nan_loss_at=[1,2]", "model.nan_loss_at.1=5", "optim.betas.0=0.5"])
    assert (config.model.nan_loss_at, config.optim.betas) == ([1, 5], (0.5, 0.999))


def test_the_optimizers_name_has_any_letter_case():
    assert load_config(TOY, ["optim.name=AdamW"]) == load_config(TOY)


ALIASED_DEPTH = "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 400))
SELECTED = "a0: xxxxxxxxxx\n" + "".join(f"a{n}: {f'${{oc.select:a{n - 1}}}' * 9}\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [base]", "a config for Hydra"),
        (ALIASED_DEPTH, "limit of 50 levels"),
        (SELECTED, "repeats more than"),
    ],
    ids=["hydra", "aliases", "select"],
)
def test_a_file_that_raytrain_does_not_read_is_told_why(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(f"extends: {TOY}\n{text}")
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "a.yaml")
