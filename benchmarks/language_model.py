"""Peak memory of examples/language_model.py with a probe of 128 × 128 tokens and with a tenth of it.

One branch's float32 logits for the whole probe would take 3.3 GB. Each size runs in a separate process,
and its peak is that process's largest resident set, the model and the optimizer included. One repeat under one break
suffices, since repeats and breaks run sequentially. Linux only.

python -m benchmarks.language_model
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

SEQUENCE_COUNT, TOKEN_COUNT = 128, 128
LIMIT_GB, LIMIT_RATIO = 6.0, 1.1


def get_peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_peaks(sequence_count):
    """Return the peak GB after two training steps and after one repeat under `mean`, and that repeat's seconds."""
    import torch

    import backflow
    from examples import language_model as example

    dataset = example.make_reports(256)
    model, optimizer = example.fine_tune_model(dataset, steps=2, batch_size=4)
    draw = backflow.draw_from(dataset, a_prime=example.corrupt_example, batch_size=4, k=2)
    training_peak, start = get_peak_gb(), time.perf_counter()
    probe = torch.randint(example.VOCABULARY_SIZE, (sequence_count, TOKEN_COUNT))
    result = backflow.measure(model, optimizer, draw, probe, repeats=1, breaks="mean", metrics="tv", clip=1.0)
    assert (result.rows["d1"] > 0).all()
    return training_peak, get_peak_gb(), time.perf_counter() - start


def main():
    peaks = []
    for sequence_count in (SEQUENCE_COUNT // 10, SEQUENCE_COUNT):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            training_peak, peak, seconds = process.submit(measure_peaks, sequence_count).result()
        print(
            f"{sequence_count:3} sequences: peak {peak:.2f} GB (training alone {training_peak:.2f} GB), {seconds:.0f} s"
        )
        peaks.append(peak)
    small_peak, full_peak = peaks
    ratio = full_peak / small_peak
    print(f"Peak {full_peak:.2f} GB, limit {LIMIT_GB}. Ratio to a tenth of the probe {ratio:.3f}, limit {LIMIT_RATIO}.")
    return full_peak > LIMIT_GB or ratio > LIMIT_RATIO


if __name__ == "__main__":
    sys.exit(main())
