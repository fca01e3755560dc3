"""The manifest, against Kubernetes' schemas, and with its containers' commands as local processes."""

import base64
import json
import os
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from hyperlaunch.cli.main import main
from hyperlaunch.config.compose import compose
from hyperlaunch.launch import network
from hyperlaunch.launch.cluster.endpoint import Endpoint
from tests.launch.launchers import ROOT, SMALL_TRAINING, Launcher, free_port, losses, train_command

OLDEST, NEWEST = "1.31", kubernetes_validate.utils.latest_version()
RECIPE = "defaults: [tiny, parts/more.yaml]\nmodel: {_target_: net.Net}\ndata: {path: texts/a.txt}\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def objects(project, capsys):
    """The objects of a manifest by their kinds, once the schemas have accepted them."""

    def objects(*args, versions=(OLDEST,)):
        capsys.readouterr()
        assert main(["kubernetes", *map(str, args)]) == 0, capsys.readouterr().err
        objects.text = capsys.readouterr().out
        found = {each["kind"]: each for each in yaml.safe_load_all(objects.text)}
        for each in found.values():
            assert re.fullmatch(r"[a-z]([-a-z0-9]{0,55}[a-z0-9])?", each["metadata"]["name"])
            for version in versions:
                kubernetes_validate.validate(each, version, strict=True)
        pod = pod_of(found)
        for container in (*pod["containers"], *pod.get("initContainers", ())):
            mounts = container["volumeMounts"]
            assert {mount["name"] for mount in mounts} <= {volume["name"] for volume in pod["volumes"]}
            assert len({mount["mountPath"] for mount in mounts}) == len(mounts)
        return found

    return objects


def pod_of(found):
    return found["Job"]["spec"]["template"]["spec"]


def trainer_of(found):
    return pod_of(found)["containers"][0]


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def files_of(found):
    """What the kubelet would put into the container."""
    config_map = found.get("ConfigMap", {})
    content = {key: text.encode() for key, text in config_map.get("data", {}).items()}
    content |= {key: base64.b64decode(text) for key, text in config_map.get("binaryData", {}).items()}
    mounts = (mount for mount in trainer_of(found)["volumeMounts"] if mount["name"] == "files")
    return {mount["mountPath"]: content[mount["subPath"]] for mount in mounts}


def expanded(text, variables):
    """As the kubelet treats a command."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda x: variables.get(x[1], x[0]) if x[0] != "$$" else "$", text)


def process_of(found, secret):
    """The trainer's command and variables, with `secret` as the content of the Secret."""
    container, variables = trainer_of(found), dict(secret)
    for entry in container["env"]:
        source = entry.get("valueFrom")
        variables[entry["name"]] = (
            secret[source["secretKeyRef"]["key"]] if source else expanded(entry["value"], variables)
        )
    return [expanded(word, variables) for word in container["command"]], variables


@pytest.mark.long
def test_many_gpu_nodes_on_a_bucket(objects):
    found = objects(
        "+recipe=llama70b", "run.dir=s3://team/runs/a", "--image=host:5000/me/it:1", versions=(OLDEST, NEWEST)
    )
    job, service, pod, trainer = found["Job"]["spec"], found["Service"], pod_of(found), trainer_of(found)
    name = found["Job"]["metadata"]["name"]
    assert list(found) == ["Service", "Job"]
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 8, 8)
    assert pod["subdomain"] == service["metadata"]["name"] and service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= job["template"]["metadata"]["labels"].items()
    assert trainer["image"] == "host:5000/me/it:1"
    assert trainer["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert pod["volumes"][0]["emptyDir"]["medium"] == "Memory" and "Claim" not in objects.text
    with pytest.raises(KeyError, match="HYPERLAUNCH_SECRET"):
        process_of(found, {})
    run = compose(process_of(found, {"HYPERLAUNCH_SECRET": "x"})[0][2:])
    assert run.launch.endpoint == (f"{name}-0.{pod['subdomain']}", service["spec"]["ports"][0]["port"])
    assert (run.run.dir, run.launch.device, run.launch.nproc_per_node) == ("s3://team/runs/a", "cuda", 8)


@pytest.mark.long
def test_the_schemas_would_refuse_a_mistyped_field(objects):
    job = objects("+recipe=tiny")["Job"]
    job["spec"]["template"]["spec"]["terminationGracePeriod"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, OLDEST, strict=True)


@pytest.mark.long
def test_bad_input_ends_the_job_and_a_preemption_costs_no_restart(objects):
    job = objects("+recipe=tiny", "launch.nnodes=2", "launch.max_restarts=5")["Job"]["spec"]
    first, *others = job["podFailurePolicy"]["rules"]
    assert (first["action"], first["onPodConditions"][0]["type"]) == ("Ignore", "DisruptionTarget")
    actions = {status: rule["action"] for rule in others for status in rule["onExitCodes"]["values"]}
    assert actions == {2: "FailJob", 75: "Ignore", 143: "Ignore"} and job["backoffLimit"] == 10
    assert job["template"]["spec"]["terminationGracePeriodSeconds"] >= 300


@pytest.mark.long
@pytest.mark.parametrize(
    ("args", "claim"),
    [
        ("", "hyperlaunch-runs"),
        ("run.dir=out", "hyperlaunch-runs"),
        ("--volume=shared:/shared/", "shared"),
        ("run.dir=/b/1e3 --volume=data:/a --volume=runs:/b --volume=runs:/c data.path=/a/*.bin", "runs"),
        (f"run.dir=/runs/{'9_É' * 80}", "hyperlaunch-runs"),
    ],
)
def test_the_run_folder_outlives_the_pod(objects, args, claim):
    found = objects("+recipe=tiny", *args.split())
    folder = Path(compose(process_of(found, {})[0][2:]).run.dir)
    mounts = [x for x in trainer_of(found)["volumeMounts"] if folder.is_relative_to(x["mountPath"])]
    innermost = max(mounts, key=lambda mount: len(mount["mountPath"]))["name"]
    volume = next(volume for volume in pod_of(found)["volumes"] if volume["name"] == innermost)
    assert volume["persistentVolumeClaim"] == {"claimName": claim}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("run.dir=/runs/a --volume=data:/data", "run.dir=/runs/a lies on no --volume"),
        ("--volume=data", "is not CLAIM:PATH"),
        ("--volume=My_Data:/data", "no name in Kubernetes"),
        ("--volume=a:/", "would hide"),
        ("--volume=a:/a --volume=b:/a", "twice"),
        ("--image=a#b", "names no image"),
        ("data._target_=large.Data", "large.py does not fit into the manifest"),
        ("run.dir=caf\udce9", "is not UTF-8"),
        ("launch.nproc_per_node=5", "does not divide"),
    ],
)
def test_refusals(project, capsys, args, message):
    write({"large.py": "#" * 200_000})
    assert main(["kubernetes", "+recipe=tiny", *args.split()]) == 2
    printed = capsys.readouterr()
    assert re.search(message, printed.err) and not printed.out


@pytest.mark.parametrize("given", ["data.path=missing.txt", "data.path=texts", "data.path=texts/large.txt"])
def test_an_input_that_cannot_travel_is_named_and_left_to_the_image(project, capsys, given):
    write({"texts/large.txt": "text " * 40_000})
    assert main(["kubernetes", "+recipe=tiny", given]) == 0
    printed, need = capsys.readouterr(), f"does not hold '{given.replace('=', f'={project}/')}'"
    assert need in printed.err and f"# The manifest {need}" in printed.out
    assert [each["kind"] for each in yaml.safe_load_all(printed.out)] == ["Job"]


@pytest.mark.long
def test_the_users_files_travel_byte_for_byte_and_nothing_else_does(objects, project):
    files = {
        "my.yaml": RECIPE.replace("\n", "\r\n").encode("utf-16"),
        "parts/more.yaml": "\ufeff# é \ntrain: {steps: 3}  \n\n".encode(),
        "net.py": b"import json\nfrom layers.block import Block\n",
        "layers/block.py": b"\tindented = '$(HOME)'",
        "texts/a.txt": " one\x85two\u2028three\n".encode(),
    }
    write(files | {".env": "KEY=1", "unused.py": "", "json/private.py": ""})
    assert files_of(objects("+recipe=my.yaml")) == {str(project / name): x for name, x in files.items()}


@pytest.mark.long
def test_built_in_files_travel_only_if_named_by_their_path(objects):
    found = objects("+recipe=smollm2_135m")
    assert not files_of(found)
    assert trainer_of(found)["resources"]["limits"] == {"nvidia.com/gpu": "2"}  # all that its batch can use
    chats = ROOT / "examples/chat_eval.jsonl"
    assert str(chats) in files_of(objects("+recipe=smollm2_135m", f"data.path={chats}"))


@pytest.mark.long
def test_text_stays_text_and_secrets_are_references(objects, monkeypatch):
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "HYPERLAUNCH_SECRET", "OWN"):
        monkeypatch.setenv(name, "value-of-a-secret")
    texts = [
        "model.args.a=$(HOME) $$(HOME) $$ $a",
        "model.args.b=${oc.env:OWN}",
        "model.args.c=${oc.env:NO,1}",
    ]
    found = objects("model._target_=net.Net", *texts, "run.dir=/r/$(HOME)\nkind: Pod", "--secret=y")
    assert "value-of" not in objects.text and 'name: "y"' in objects.text
    command, _ = process_of(found, {"OWN": "1"})
    assert {*texts, "run.dir=/r/$(HOME)\nkind: Pod"} <= set(command)
    with pytest.raises(KeyError, match="OWN"):
        process_of(found, {})


@pytest.mark.long
def test_the_server_runs_beside_the_trainer_and_shares_its_weights(objects):
    keys = ["+recipe=tiny", "objective=grpo", "objective.rewards=[hyperlaunch.rewards.exact_match]"]
    keys += ["generation.max_tokens=8"]
    found = objects(
        *keys, "data.path=s3://b/p.jsonl", "generation.server=http://localhost:8000", "run.dir=s3://b/r"
    )
    (server,), trainer = pod_of(found)["initContainers"], trainer_of(found)
    assert server["restartPolicy"] == "Always" and server["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    weights = {"name": "weights", "mountPath": compose(process_of(found, {})[0][2:]).generation.server_dir}
    assert weights in server["volumeMounts"] and weights in trainer["volumeMounts"]
    assert any(word.startswith(weights["mountPath"]) for word in server["command"])
    assert "--host=127.0.0.1" in server["command"]
    assert {"HF_TOKEN", "HF_ENDPOINT", "HTTPS_PROXY"} <= {each["name"] for each in server["env"]}


@pytest.mark.parametrize(
    ("server", "key"),
    [("http://localhost:8000", "model.pretrained"), ("http://vllm:8000", "generation.server_dir")],
)
def test_what_the_server_reads_must_lie_on_a_volume(project, capsys, server, key):
    keys = ["objective=grpo", "objective.rewards=[hyperlaunch.rewards.exact_match]", "train.seq_len=512"]
    keys += [
        "data.path=s3://b/p.jsonl",
        "run.dir=s3://b/r",
        f"generation.server={server}",
        f"{key}=/shared/a",
    ]
    assert main(["kubernetes", *keys]) == 2
    assert f"{key}=/shared/a lies on no --volume" in capsys.readouterr().err
    assert main(["kubernetes", *keys, "--volume=shared:/shared"]) == 0


def test_mlflow_needs_a_store_that_outlives_the_pod(project, capsys):
    for flags, is_needed in (([], True), ([f"--volume=work:{project}"], False)):
        assert main(["kubernetes", "+recipe=tiny", "log.mlflow_experiment=a", *flags]) == 0
        assert ("key: MLFLOW_TRACKING_URI\n" in capsys.readouterr().out) == is_needed


def test_a_replaced_pod_waits_until_its_own_name_leads_to_it(monkeypatch):
    answers = iter(["192.0.2.1", "127.0.0.1"])
    monkeypatch.setattr(network, "resolve", lambda host: next(answers))
    monkeypatch.setattr(network, "claim_endpoint", lambda host, address, port: address == "127.0.0.1" or None)
    monkeypatch.setattr("socket.gethostname", lambda: "job-0")
    assert Endpoint(compose(["launch.rdzv_endpoint=job-0.job"]).launch).is_here


@pytest.mark.ranks
@pytest.mark.slow
def test_two_pods_on_empty_disks_are_preempted_and_resume_from_the_bucket(objects, project, tmp_path, bucket):
    write({"my.yaml": "defaults: [tiny]\ndata: {path: a.txt}\n", "a.txt": Path(os.__file__).read_text()})
    keys = ["+recipe=my.yaml", *SMALL_TRAINING[1:], "train.steps=400", "checkpoint.every=50"]
    with Launcher(train_command(*keys, f"run.dir={tmp_path}/one"), project, PYTHONPATH=str(ROOT)) as one:
        assert one.wait() == 0
    found = objects(*keys, f"run.dir={bucket.url}/run", "launch.nnodes=2", "launch.nproc_per_node=1")
    shutil.rmtree(project)
    write(files_of(found))
    command, variables = process_of(found, {"HYPERLAUNCH_SECRET": "sixteen or more characters"})
    host = re.search(r"launch.rdzv_endpoint=(\S+)", " ".join(command))[1]

    def start_pods(stack, attempt):
        words = [word.replace(host, f"127.0.0.1:{free_port()}") for word in command]
        for index in range(found["Job"]["spec"]["parallelism"]):
            (disk := tmp_path / f"disk-{attempt}-{index}").mkdir()
            own = variables | dict.fromkeys(("HOME", "TMPDIR", "HYPERLAUNCH_CACHE"), str(disk))
            own |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
            yield stack.enter_context(
                Launcher([sys.executable, "-m", *words], trainer_of(found)["workingDir"], **own)
            )

    with ExitStack() as stack:
        pods = list(start_pods(stack, 0))
        pods[0].until(lambda: "step 10/" in pods[0].output + pods[1].output)
        pods[1].process.terminate()
        assert [pod.wait() for pod in pods] == [143, 143]
        pods = list(start_pods(stack, 1))
        assert [pod.wait() for pod in pods] == [0, 0]
        assert "step 1/" not in pods[0].output + pods[1].output
    rows = [json.loads(line) for line in bucket.get("run/metrics.jsonl").splitlines()]
    assert [row["step"] for row in rows] == list(range(1, 401))
    assert {row["step"]: row["loss"] for row in rows} == pytest.approx(
        dict(losses(tmp_path / "one")), rel=1e-5
    )


@pytest.mark.ranks
@pytest.mark.slow
def test_the_run_command_of_the_skypilot_example(project, tmp_path, bucket):
    page = (ROOT / "docs/kubernetes.md").read_text()
    task = yaml.safe_load(re.search(r"```yaml\n(num_nodes.*?)```", page, re.S)[1])
    recipe = {"defaults": ["tiny"], **dict(key.split("=") for key in SMALL_TRAINING[1:])}
    write({"my.yaml": yaml.safe_dump(recipe | {"train.steps": 3, "launch.nproc_per_node": 1})})
    variables = {"RUN_DIR": f"{bucket.url}/run", "HYPERLAUNCH_SECRET": "sixteen or more characters"}
    assert set(variables) == {*task["envs"], *task["secrets"]}
    variables |= {"SKYPILOT_NUM_NODES": str(task["num_nodes"]), "PYTHONPATH": str(ROOT)}
    variables["SKYPILOT_NODE_IPS"] = f"127.0.0.1:{free_port()}\n127.0.0.2"
    with ExitStack() as stack:
        nodes = []
        for index in range(task["num_nodes"]):
            (home := tmp_path / f"home{index}").mkdir()
            (home / "venv").symlink_to(sys.prefix)
            own = variables | {"HOME": str(home), "SKYPILOT_NODE_RANK": str(index), "OMP_NUM_THREADS": "1"}
            nodes.append(stack.enter_context(Launcher(["bash", "-ec", task["run"]], project, **own)))
        assert [node.wait() for node in nodes] == [0, 0]
        assert "2 x cpu" in nodes[0].output + nodes[1].output
    assert len(bucket.get("run/metrics.jsonl").splitlines()) == 3
