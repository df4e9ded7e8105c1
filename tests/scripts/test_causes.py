"""A failure is named by the script's own exception, whatever is printed after it."""

import pytest

from raytrain.trainables.script.causes import failure_from

HYDRA = "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
TORCHRUN = """W0104 torch/distributed/elastic/multiprocessing/api.py:900] Sending process 9 closing signal
E0104 12:00:00 7 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: 1) local_rank: 0
Traceback (most recent call last):
  File "/env/torch/distributed/launcher/api.py", line 270, in launch_agent
    raise ChildFailedError(
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
train.py FAILED
Root Cause (first observed failure):
[0]:
  exitcode  : 1 (pid: 8)
  error_file: <N/A>
  traceback : To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html
============================================================
"""


def raised(exception, rank=""):
    lines = ["Traceback (most recent call last):", '  File "/a/train.py", line 3, in f', "    g()", exception]
    return "".join(f"{rank}{line}\n" for line in lines)


def failure(output, code=1):
    return failure_from(output.splitlines(), code, "t001")


@pytest.mark.parametrize("exception", ["ValueError: odd size", "train.Diverged: too high", "AssertionError"])
@pytest.mark.parametrize("rank", ["", "[rank1]: "])
@pytest.mark.parametrize(
    "footer",
    [
        "",
        HYDRA,
        TORCHRUN,
        HYDRA + TORCHRUN,
        raised("RuntimeError: [gloo] Connection closed by peer", "[rank0]: ") + TORCHRUN,
        raised("subprocess.CalledProcessError: Command 'x' returned non-zero exit status 1."),
        "Exception ignored in: <function tqdm.__del__>\n" + raised("TypeError: cannot unpack"),
        "wandb: Find logs at: wandb/run-1/logs\n" * 30,
        "[rank0]:[W104] Warning: destroy_process_group() was not called before program exit\n",
    ],
)
def test_the_scripts_own_exception_is_named(exception, rank, footer):
    found = failure("mean squared error 0.5\n" + raised(exception, rank) + footer)
    assert found.message == f"it ended with exit status 1: {exception}"
    assert exception in found.traceback


@pytest.mark.parametrize("footer", ["", HYDRA, TORCHRUN])
@pytest.mark.parametrize("said", ["train.py: error: invalid int value: 'x'", "Could not override 'lrr'."])
def test_a_message_without_a_traceback_is_named(said, footer):
    assert failure(f"starting\n{said}\n{footer}").message.endswith(f"status 1: {said}")


def test_a_rank_that_was_killed_is_named_by_the_launcher():
    assert "exitcode: -9" in failure("epoch 1\n" + TORCHRUN.replace("exitcode: 1", "exitcode: -9")).message


def test_failures_are_alike_if_only_their_numbers_differ():
    caught = raised("ImportError: no flash attention")
    outputs = [raised("ValueError: size 3"), raised("ValueError: size 12"), raised("KeyError: 'a'")]
    outputs += [raised("KeyError: 'a'").replace("line 3", "line 4"), caught + "too wide", caught + "no data"]
    signatures = [failure(output).signature for output in outputs]
    assert signatures[0] == signatures[1]
    assert len(set(signatures)) == 5


def test_silence_is_named_by_the_signal():
    assert failure("", -9).message == "it ended with the signal Killed"
