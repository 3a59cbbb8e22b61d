"""The commands and measurements whose results are pinned to commit 624bd8f.

The tests and `generate_fixture.py` share this module, so it uses only the public interface, as it was at that commit.
"""

import contextlib
import io
import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import backflow
import backflow.kernel.__main__
import backflow.run

RELEASED_OUTPUT = Path(__file__).parent / "fixture" / "output"
EXPECTED_DIRECTORY = Path(__file__).parent / "fixture" / "expected"

TABLE_NAMES = (
    *("shards", "curves", "diagnostics", "pilots"),
    *("tomography", "channels", "linearised", "transitions", "curricula"),
    *("kernel", "kernel_probes"),
)
# These depend on the machine or on rounding (`excess` is the duality gap at which an iterative fit stopped).
MACHINE_DEPENDENT_COLUMNS = ("start_hash", "device", "threads", "excess")
# Ids are compared separately, and names do not depend on the computation.
LABEL_COLUMNS = ("group", "setup", "experiment", "dataset", "model", "regime", "stage", "optimizer", "variant", "data")

# For each key of `backflow.run` whose default now changes the results, the override that restores those of 624bd8f.
RELEASED_BEHAVIOUR_OVERRIDES = ("stage.clip=null",)

# A command is a string of overrides. One that starts with "kernel " is for `backflow.kernel`, any other for
# `backflow.run`. Each plans a single job, because several jobs would start a worker process.
RUN_DEFAULTS = (
    "dataset=custom dataset.path=images.npz model=mlp +model.width=4 stage.batch_size=8 stage.lr=0.01 seeds=[0] "
    "repeats=2 batch_size=6 probe.size=8 diagnostics=false dtype=float64 metric=tv break=none"
)
SMALL_KERNEL = "kernel setting.width=8 setting.horizon=10 setting.window=4 examples=12 lr=0.01"
SMALL_TOMOGRAPHY = "experiment=tomography ~arms regime.k=2 tomography.first=[color,blur] tomography.second=[weak]"
SMALL_LINEARISED = "experiment=linearised regime.k=2 linearised.scales=[1.0,0.1]"
SMALL_CURRICULUM = "experiment=curriculum regime.k=1 curriculum.stages=[weak,color,blur] curriculum.steps=3"

# The commands that wrote RELEASED_OUTPUT.
FIXTURE_COMMANDS = {
    "witness": "seeds=[0,1] break=[none,reset,mean] metric=[tv,js,hellinger] diagnostics=true horizon=2 lag=1",
    "precision": "regime=orthogonal seeds=[0,1,2] precision=0.5 pilot.seeds=2 pilot.repeats=2 probe.part=4",
    "tomography": f"{SMALL_TOMOGRAPHY} seeds=[0,1]",
    "linearised": f"{SMALL_LINEARISED} seeds=[0,1]",
    "curriculum": f"{SMALL_CURRICULUM} seeds=[0,1] break=[none,reset] curriculum.random_orders=1",
    "kernel": f"{SMALL_KERNEL} seeds=[0,1]",
}
# For these of FIXTURE_COMMANDS, the override that adds rows to the stored groups.
EXTENSIONS = {
    "witness": "repeats=3",
    "tomography": "repeats=3",
    "linearised": "repeats=3",
    "curriculum": "curriculum.random_orders=2",
    "kernel": "seeds=[0,1,2]",
}

# Composing a command takes longer than running it, so each command below combines several options.

# Built-in options whose ids and rows are both pinned.
ALL_BREAKS = "break=[none,reset,mean,swap,mean_first_moment,mean_second_moment]"
BUILT_IN_COMMANDS = {
    "sgd-negative": "optimizer=sgd regime=negative",
    "nesterov-resonant_strong": "optimizer=nesterov regime=resonant_strong stage.checkpoint=weights.safetensors",
    "adamw-standard": f"optimizer=adamw regime=standard warmup=4 {ALL_BREAKS} metric=[tv,js,hellinger]",
    "rmsprop-orthogonal": "optimizer=rmsprop regime=orthogonal augment.shared_look=true probe.part=4",
    "muon-resonant_mid": "optimizer=muon regime=resonant_mid",
    **{
        f"kernel-{name}": f"kernel setting={name} seeds=[3] examples=4"
        for name in ("base", "narrow", "long", "wide", "deep")
    },
    "kernel-shallow-digits": "kernel setting=shallow seeds=[3] examples=4 data=digits",
    "kernel-short-npz": "kernel setting=short seeds=[3] examples=4 data=npz data.path=regression.npz",
}

# Built-in models, stages and studies at their default size, too slow to run in a test. Only their ids are pinned.
FULL_SIZE_DEFAULTS = "dataset=custom dataset.path=images.npz batch_size=6 seeds=[0] repeats=1 diagnostics=false"
FULL_SIZE_COMMANDS = {
    "mlp-late-curriculum": "model=mlp stage=late experiment=curriculum probe.size=8",
    "smallcnn-early-tomography": "model=smallcnn stage=early experiment=tomography ~arms",
    "mobilenetv2-init-linearised": "model=mobilenetv2 stage=init experiment=linearised",
    "resnet18-early": "model=resnet18 stage=early",
    "vgg11-early": "model=vgg11 stage=early",
    "vit_b16-init": "model=vit_b16 stage=init",
}

# Together these use every random key of a job. Their ids hash this file, so only their rows are pinned.
DROPOUT_MODEL = f"model._target_={__name__}.build_dropout_model dataset.path=large_test_split.npz seeds=[3]"
RANDOM_KEY_COMMANDS = {
    name: f"{DROPOUT_MODEL} {overrides}"
    for name, overrides in {
        "init-per_example-warmup": "stage=init regime.aug_a=none augment.per_example=false warmup=18",
        "per_step-shared_crop-part": "regime=orthogonal augment.per_step=false augment.shared_crop=true probe.part=3",
        "shared_look-horizon-diagnostics": "regime=orthogonal augment.shared_look=true horizon=2 diagnostics=true",
        "tomography": f"{SMALL_TOMOGRAPHY} tomography.first=[none,weak,color,blur] probe.size=32 probe.part=24",
        "linearised": f"{SMALL_LINEARISED} break=[none,mean] probe.part=3",
        # Its training is visible only in the accuracy, which needs a high rate to depend on each draw.
        "curriculum": f"{SMALL_CURRICULUM} curriculum.random_orders=3 break=[none,reset] regime.lr=0.5",
    }.items()
}

LIBRARY_CASES = ("draw_from", "custom_draw", "random_probe")


def build_arguments(command, output_directory, run_defaults=RUN_DEFAULTS):
    """Return the entry point and the argument list of `command`. Every job's arguments pass through here."""
    overrides = command.split()
    if overrides[0] == "kernel":
        main, overrides = backflow.kernel.__main__.main, overrides[1:]
    else:
        main, overrides = backflow.run.main, [*run_defaults.split(), *overrides, *RELEASED_BEHAVIOUR_OVERRIDES]
    overrides += ["device=cpu", "threads=1", "aggregate=false", f"out={output_directory}"]
    return main, list({override.partition("=")[0]: override for override in overrides}.values())


@contextlib.contextmanager
def preserve_process_settings():
    """Restore the process-wide settings that a job changes."""
    attributes = [
        (torch.backends.cudnn, "benchmark"),
        (torch.backends.cudnn, "allow_tf32"),
        (torch.backends.cuda.matmul, "allow_tf32"),
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    ]
    values, import_path = [getattr(owner, name) for owner, name in attributes], list(sys.path)
    thread_count, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            for (owner, name), value in zip(attributes, values, strict=True):
                setattr(owner, name, value)
            sys.path[:] = import_path
            torch.set_num_threads(thread_count)
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def run_command(command, output_directory, run_defaults=RUN_DEFAULTS, expected_exit_code=0):
    """Run `command` in this process. The working directory must hold the files of `write_input_files`."""
    main, arguments = build_arguments(command, output_directory, run_defaults)
    with preserve_process_settings():
        exit_code = main(arguments)
    assert exit_code == expected_exit_code, f"Exit code {exit_code}, expected {expected_exit_code}: {arguments}"


def generate_images(count, seed):
    """Return noisy 32×32 images in 3 classes, and their labels. NumPy never changes `RandomState`'s streams."""
    labels = np.arange(count) % 3
    class_colours = np.array([[112, 100, 100], [100, 112, 100], [100, 100, 112]])
    generator = np.random.RandomState(seed)
    blocks = generator.randint(-60, 61, (count, 4, 4, 3)).repeat(8, 1).repeat(8, 2)
    noise = generator.randint(-30, 31, (count, 32, 32, 3))
    return (class_colours[labels, None, None] + blocks + noise).astype(np.uint8), labels


def write_input_files(directory):
    """Write the synthetic data sets that the commands name."""
    train_x, train_y = generate_images(24, seed=0)
    for name, test_count in (("images", 12), ("large_test_split", 150)):
        test_x, test_y = generate_images(test_count, seed=1)
        np.savez(directory / f"{name}.npz", train_x=train_x, train_y=train_y, test_x=test_x, test_y=test_y)
    values = np.random.RandomState(2).randint(-64, 65, (32, 7)) / 32
    np.savez(directory / "regression.npz", x=values[:, :5], y=values[:, 5:])


class PortableDropout(nn.Module):
    """Dropout from the global generator. `nn.Dropout` draws other masks in torch builds with MKL than without."""

    def __init__(self, active_in_eval_mode=False):
        super().__init__()
        self.active_in_eval_mode = active_in_eval_mode

    def forward(self, inputs):
        if not (self.training or self.active_in_eval_mode):
            return inputs
        return inputs * (torch.rand(inputs.shape, dtype=torch.float64) >= 0.25) / 0.75


def build_dropout_model(classes, width):
    """Return a smooth model, so that a rounding error in the weights stays a rounding error in the rows."""
    hidden_count = 4 * width
    layers = [nn.AvgPool2d(4), nn.Flatten(), nn.Linear(192, hidden_count), nn.Tanh(), PortableDropout()]
    return nn.Sequential(*layers, nn.Linear(hidden_count, classes))


def add_noise(inputs):
    """Add noise from each global generator that `measure` seeds: torch's, NumPy's and Python's."""
    return inputs + torch.rand(inputs.shape, dtype=torch.float64) * np.random.rand() - random.random()


class NoisyProbe:
    """Probe batches that use the global generators, as an augmenting `DataLoader` does."""

    def __init__(self, inputs):
        self.inputs = inputs

    def __iter__(self):
        return map(add_noise, self.inputs.split(4))


def measure_library_case(name, seed=3):
    """Return the `backflow.Result` of one of LIBRARY_CASES. Weights and data are the same bits on any machine."""
    generator = np.random.RandomState(4)
    inputs, targets = torch.from_numpy(generator.randint(-64, 65, (48, 5)) / 32), torch.arange(48) % 3
    dataset, probe = torch.utils.data.TensorDataset(inputs[:40], targets[:40]), inputs[40:]
    with torch.random.fork_rng(devices=[]):
        dropout = PortableDropout(active_in_eval_mode=name == "random_probe")
        model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), dropout, nn.Linear(8, 3)).double()
    for parameter in model.parameters():
        parameter.data = torch.from_numpy(generator.randint(-64, 65, parameter.shape) / 128)

    def draw_batches(generator):
        indices = torch.randint(40, (3, 2, 6), generator=generator)
        return tuple([(add_noise(inputs[rows]), targets[rows]) for rows in phase] for phase in indices)

    options = {"repeats": 2, "warmup": 2, "horizon": 2, "lag": 1, "seed": seed}
    if name == "draw_from":
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        draw = backflow.draw_from(dataset, add_noise, add_noise, add_noise, batch_size=6, k=2, same_classes=True)
        return backflow.measure(model, optimizer, draw, probe, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options |= {"breaks": ("none", "swap", "mean_first_moment"), "metrics": ("tv",), "clip": 1.0}
    probe = NoisyProbe(probe) if name == "random_probe" else probe
    return backflow.measure(model, optimizer, draw_batches, probe, **options)


def save_library_case(name, output_directory, seed=3, **options):
    measure_library_case(name, seed).save(output_directory, name="example", run="first", step=100, **options)


def read_tables(output_directory):
    """Return each table that `output_directory` holds, by name."""
    names = [name for name in TABLE_NAMES if any((output_directory / name).glob("*.parquet"))]
    return {name: pd.read_parquet(output_directory / name) for name in names}


def read_values(output_directory):
    """Return the tables without ids, names and machine-dependent columns."""
    tables = read_tables(output_directory)
    if "shards" in tables:  # the other tables of a group name its break only through the id
        breaks = dict(zip(tables["shards"]["group"], tables["shards"]["break"], strict=True))
        for name in tables.keys() & {"curves", "diagnostics"}:
            tables[name]["break"] = tables[name]["group"].map(breaks)
    return {
        name: rows.drop(columns=[*MACHINE_DEPENDENT_COLUMNS, *LABEL_COLUMNS], errors="ignore")
        for name, rows in tables.items()
    }


def read_ids(output_directory):
    """Return the ids of the groups, checkpoints and jobs in `output_directory`."""
    groups = {group for rows in read_tables(output_directory).values() for group in rows["group"]}
    return {
        "groups": sorted(groups),
        "checkpoints": sorted(path.stem for path in output_directory.glob("checkpoints/*.safetensors")),
        "jobs": sorted(path.name.partition(".")[0] for path in output_directory.glob("jobs/*.attempt.json")),
    }


def read_csv(source):
    return pd.read_csv(source, keep_default_na=False, na_values=[""])


def convert_to_csv_dtypes(rows):
    return read_csv(io.StringIO(rows.to_csv(index=False)))


def read_expected_json(name):
    return json.loads((EXPECTED_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def copy_released_checkpoint(directory, released_output=RELEASED_OUTPUT):
    """Write the file that the command with `stage.checkpoint` names."""
    shutil.copyfile(min(released_output.glob("checkpoints/*.safetensors")), directory / "weights.safetensors")


def assert_rows_close(actual, expected, rtol, atol):
    """Compare the columns of `expected`, in any row order. Only floats may differ, by the tolerances."""
    actual = convert_to_csv_dtypes(actual[list(expected.columns)])
    # The key of every table is among the columns that are not measurements. `scale` is the one float in a key.
    key = [name for name in expected if name == "scale" or actual[name].dtype != float]
    actual, expected = (rows.sort_values(key, ignore_index=True) for rows in (actual, convert_to_csv_dtypes(expected)))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_exact=False, rtol=rtol, atol=atol)
