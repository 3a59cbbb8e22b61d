"""An invalid value gives a short message with the key and its allowed values, and a non-zero exit code."""

import shlex

import pytest

EXPECTED_ERRORS = {
    "regime.k=0": "regime.k=0: Input should be greater than or equal to 1",
    "regime.overlap=1.5": "regime.overlap=1.5: Input should be less than or equal to 1",
    "regime.lr=nan": "regime.lr=nan: Input should be a finite number",
    "regime.aug_b=strong": "regime.aug_b=strong: Input should be 'none', 'weak', 'color' or 'blur'",
    "repeats=true": "repeats=True: Input should be a valid integer",
    "diagnostics=no": "diagnostics=no: Input should be a valid boolean",
    "seeds=5": "seeds=5: expected a list of seeds",
    "seeds=[1,1]": "each value may appear only once",
    "seeds=[0,": "seeds=[0,: expected key=value",
    "device=gpu": "device=gpu: ",
    "amp=true dtype=float64": "amp=true requires dtype=float32, got dtype=float64",
    "batch_size=80": "batch_size=80: at overlap 0.5, A and B need 120 different training examples, and there are 96",
    "stage.clip=0": "stage.clip=0: Input should be greater than 0",
    "+arms.a.when.colour=red": "arms.a.when={'colour': 'red'}: expected keys among dataset,",
    "experiment=linearised shared_dropout=false": "shared_dropout must be true",
    "repeets=3": "repeets: unknown key",
    "+repeets=3": "repeets: unknown key",
    "repeats": "repeats: expected key=value",
    "model=resnet": "model=resnet is unknown. Choose from mlp, mobilenetv2, resnet18",
    "model=null": "model=null is unknown. Choose from mlp,",
    "-m stage=1,2": "stage=1 is unknown. Choose from early,",
    "break=[none,no]": "break=no is unknown. Choose from mean,",
    "break=[]": "breaks: a value is required",
    "~dataset": "dataset: a value is required",
    "regime=standard,negative": "regime has several values. Add -m to run a job for each.",
    "regime=[standard,negative]": "a job has one regime",
    "-m regime=glob(x*)": "regime=glob(x*) matches nothing. Choose from negative,",
    "-m regime.k=3,0": "regime.k=0: ",
    "-m repeats=range(1,200) regime.k=range(1,200)": "The sweep has 39601 jobs",
    "-m workers=1,2": "workers cannot be swept",
    "-m dataset=cifar10,cifar100 dataset.path=x": "dataset.path applies to one dataset",
    "experiment=demo experiment=paper": "experiment is given twice",
    "-m experiment=demo,paper": "experiment cannot be swept",
    "dataset.path=": "dataset.path= is empty",
    "dataset.path=nowhere": "nowhere does not exist. Point it at train/",
    "dataset.path=.": "holds no data that can be read",
    "dataset=custom data_root=nowhere": "Point at a copy with dataset.path=PATH",
    "dataset.classes=10": "has 10 classes, but the data at",
    "stage.checkpoint=nowhere.pt": "nowhere.pt is not a file",
    "--config-dir nowhere": "nowhere is not a directory",
    "model=smallcnn model.batchnorm=no": "model.batchnorm=no: expected true or false",
    "+model.depth=3": "unexpected keyword argument 'depth'",
    "model._target_=nowhere.net": "_target_=nowhere.net cannot be imported",
    "model._target_=math.sqrt": "model failed in preflight",
    "optimizer.weight_decay=-1": "optimizer failed in preflight: ValueError: Invalid weight_decay",
    "optimizer.weight_decay=nan": "optimizer.weight_decay=nan: expected a finite number",
    "model=smallcnn optimizer=muon": "optimizer=muon: this model has no hidden 2-D weight",
    "break=mean_second_moment": "`second_moment`, which this optimizer does not keep",
    "breaks.mean._target_=backflow.protocol.breaks.median": "breaks.median cannot be imported",
    "metrics.tv._target_=torch.add": "metric=tv failed in preflight: ValueError: expected one value",
}


@pytest.mark.parametrize("command", EXPECTED_ERRORS)
def test_invalid_value_is_rejected_before_any_job_starts(run_job, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_job(*shlex.split(command), check=False)
    assert result.exit_code == 1
    assert EXPECTED_ERRORS[command] in result.stderr
    assert len(result.stderr.splitlines()) <= 3
    assert not (result.out / "sweeps").exists()


def test_invalid_value_prints_no_traceback(run_process):
    result = run_process("regime.k=0", check=False)
    assert (result.exit_code, result.stderr) == (
        1,
        "error: regime.k=0: Input should be greater than or equal to 1\n",
    )


def test_out_that_is_file_is_reported(run_job, tmp_path):
    (tmp_path / "out").write_text("notes")
    result = run_job(check=False)
    assert result.exit_code == 1 and str(result.out) in result.stderr
    assert result.out.read_text() == "notes"
