"""Models in one process share its threads and its account of memory."""

import json
import subprocess
import sys
import threading

import pytest
from support.tiny import random_model, save_model

import forerun


def in_new_process(program, *arguments):
    """Other tests leave models loaded in this one."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_pool_is_as_large_as_the_largest_open_model_needs(tiny_folder):
    program = """
import os, sys, time, forerun
forerun.load(sys.argv[1], threads=1).close()  # libraries start threads of their own
def count():
    time.sleep(0.1)  # a joined thread stays listed for a moment
    return len(os.listdir("/proc/self/task"))
base, models, counts = count(), [], []
for threads in 4, 3, 6, 4:
    models.append(forerun.load(sys.argv[1], threads=threads))
    counts.append(count() - base)
for index in 2, 0, 3, 1:
    models[index].close()
    counts.append(count() - base)
print(counts)
"""
    assert in_new_process(program, tiny_folder) == [3, 3, 5, 5, 3, 3, 2, 0]


def test_models_that_run_at_once_and_come_and_go_give_their_own_answers(tiny_folder):
    def answer(threads):
        with forerun.load(tiny_folder, threads=threads) as model:
            return model.generate("abc" * 99, seed=1, max_tokens=200, ignore_eos=True, logprobs=1)

    expected, results = answer(1).logprobs, []
    callers = [
        threading.Thread(target=lambda t=t: results.extend(answer(t) for _ in range(3)))
        for t in (1, 2, 3, 5)
    ]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert [result.logprobs == expected for result in results] == [True] * 12


def test_the_ledger_counts_shared_weights_once_and_notes_a_crowd(tiny_folder, tmp_path):
    program = """
import json, sys, forerun
from forerun._api import loading
from forerun._ledger import LEDGER
first, used = forerun.load(sys.argv[1]), []
size = first.info.weight_bytes
loading.usable_memory = lambda: (128 << 20) + size * 3 // 2
again = forerun.load(sys.argv[1])
used.append(LEDGER.used_bytes / size)
other = forerun.load(sys.argv[2])
used.append(LEDGER.used_bytes / size)
other.generate("a", max_tokens=1)
used.append(LEDGER.used_bytes > 2 * size)
other.close()
used.append(LEDGER.used_bytes / size)
del first, again
print(json.dumps([[*used, LEDGER.used_bytes], other.info.notes]))
"""
    used, (note,) = in_new_process(program, tiny_folder, save_model(tmp_path, random_model(1)))
    assert used == [1, 2, True, 1, 0]
    assert note.startswith(f"the loaded models ({tiny_folder}, {tmp_path}) take")
