"""The container files, as far as they can be checked with no Docker engine and no Kubernetes."""

import os
import shlex
from importlib.metadata import version
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import typer
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.serve.schema import ServeDeploySchema

from outrider import __version__
from outrider.cli import app
from outrider.serve.settings import ServerSettings
from outrider.tuning.sweep.config import read_sweep
from tests.support.paths import ROOT

KUBERNETES = "1.34"
CLUSTERS = {"RayJob": "rayClusterSpec", "RayService": "rayClusterConfig"}


def manifests():
    files = sorted((ROOT / "recipes/kuberay").glob("*.yaml"))
    return {each["kind"]: each for path in files for each in yaml.safe_load_all(path.read_text())}


def cluster(kind):
    return manifests()[kind]["spec"][CLUSTERS[kind]]


def pods(kind):
    """The head's comes first."""
    return [group["template"] for group in (cluster(kind)["headGroupSpec"], *cluster(kind)["workerGroupSpecs"])]


def strict(schema):
    """Kubernetes drops a field that a CRD does not name. Here that is a failure."""
    if "properties" in schema:
        properties = {name: strict(inner) for name, inner in schema["properties"].items()}
        return schema | {"properties": properties, "additionalProperties": False}
    inner = [key for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)]
    return schema | {key: strict(schema[key]) for key in inner}


@pytest.mark.parametrize("kind", CLUSTERS)
def test_they_fit_kuberays_definitions(kind):
    if not (folder := os.environ.get("KUBERAY_CRDS")):
        pytest.skip("KUBERAY_CRDS does not name KubeRay's ray-operator/config/crd/bases")
    manifest = manifests()[kind]
    definition = yaml.load(Path(folder, f"ray.io_{kind.lower()}s.yaml").read_text(), yaml.CSafeLoader)["spec"]
    versions = {f"{definition['group']}/{each['name']}": each["schema"] for each in definition["versions"]}
    check = jsonschema.Draft4Validator(strict(versions[manifest["apiVersion"]]["openAPIV3Schema"])).validate
    check(manifest)

    manifest["spec"][CLUSTERS[kind]]["workerGroupSpecs"][0]["maxReplica"] = 1
    with pytest.raises(jsonschema.ValidationError, match="maxReplica"):
        check(manifest)


@pytest.mark.parametrize(("kind", "replicas"), [("RayJob", (2, 2)), ("RayService", (2, 3))])
def test_rays_autoscaler_reads_their_clusters(kind, replicas):
    """This reader comes with Ray, so the clusters are checked even where KubeRay's definitions are not at hand."""
    resource = {"metadata": {"name": "outrider", "namespace": "default"}, "spec": cluster(kind)}
    config = _derive_autoscaling_config_from_ray_cr(resource)
    groups = config["available_node_types"]
    assert groups.pop(config["head_node_type"])["resources"]["CPU"] == 0
    [workers] = groups.values()
    assert (workers["min_workers"], workers["max_workers"]) == replicas
    assert workers["resources"] == {"CPU": 8, "memory": 24 * 2**30}


def test_pods_and_the_other_objects_fit_kubernetes_schemas():
    objects = [each for kind, each in manifests().items() if kind not in CLUSTERS]
    objects += [{"apiVersion": "v1", "kind": "Pod"} | pod for kind in CLUSTERS for pod in pods(kind)]
    for each in objects:
        kubernetes_validate.validate(each, KUBERNETES, strict=True)

    objects[-1]["spec"]["containers"][0]["resource"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="'resource'"):
        kubernetes_validate.validate(objects[-1], KUBERNETES, strict=True)


@pytest.mark.parametrize("kind", CLUSTERS)
def test_they_name_these_versions(kind):
    assert cluster(kind)["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    assert {pod["spec"]["containers"][0]["image"] for pod in pods(kind)} == {f"outrider:{__version__}"}


@pytest.mark.parametrize("kind", CLUSTERS)
def test_their_workers_keep_their_priority(kind):
    for pod in pods(kind):
        assert {"name": "RAY_worker_niceness", "value": "0"} in pod["spec"]["containers"][0]["env"]


def test_the_job_reads_a_valid_sweep_and_writes_to_its_volume(tmp_path):
    objects, head = manifests(), pods("RayJob")[0]["spec"]
    _, name, *words = shlex.split(objects["RayJob"]["spec"]["entrypoint"])
    given = typer.main.get_command(app).commands[name].make_context(name, words).params
    volumes = {volume["name"]: volume for volume in head["volumes"]}
    mounted = {Path(mount["mountPath"]): volumes[mount["name"]] for mount in head["containers"][0]["volumeMounts"]}

    sweep, claim = Path(given["file"]), mounted[Path(given["out"]).parent]["persistentVolumeClaim"]
    assert mounted[sweep.parent]["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
    assert claim["claimName"] == objects["PersistentVolumeClaim"]["metadata"]["name"]
    (tmp_path / sweep.name).write_text(objects["ConfigMap"]["data"][sweep.name])
    assert "auto" in read_sweep(tmp_path / sweep.name).space


def test_the_service_runs_the_recipe_with_a_key_from_a_secret():
    config = yaml.safe_load(manifests()["RayService"]["spec"]["serveConfigV2"])
    served = ServeDeploySchema.model_validate(config)
    assert served.model_dump(mode="json", exclude_unset=True) == config  # it ignores keys that it does not know
    [application] = served.applications
    [recipe] = yaml.safe_load((ROOT / "recipes/serve.yaml").read_text())["applications"]
    models, [workers] = ServerSettings.from_args(application.args).models, cluster("RayService")["workerGroupSpecs"]
    assert application.import_path == recipe["import_path"]
    assert [model.name for model in models] == list(recipe["args"]["decoders"])

    cores = int(workers["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"])
    assert {model.decoder.threads for model in models} == {cores}  # a pod holds one replica
    assert workers["minReplicas"] == sum(model.min_replicas for model in models)
    assert workers["maxReplicas"] == sum(model.max_replicas for model in models)
    for pod in pods("RayService"):
        variables = {each["name"]: each for each in pod["spec"]["containers"][0]["env"]}
        assert "secretKeyRef" in variables["OUTRIDER_API_KEY"]["valueFrom"]


def test_the_build_context_holds_what_the_package_links_to():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    layers = {path.resolve().name for path in (ROOT / "outrider").iterdir() if path.is_symlink()}
    assert kept == layers | {"outrider", "pyproject.toml", "README.md", "LICENSE"}
