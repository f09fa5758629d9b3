"""What the images must hold. No test builds one."""

import re
import tomllib

from tests.k8s.manifests import ROOT

STAGES = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM |\Z)", (ROOT / "Dockerfile").read_text(), re.M | re.S))


def test_the_training_image_can_compile_and_finds_the_driver_on_gke_and_infiniband():
    assert list(STAGES)[-1] == "train"  # which `docker build` makes by default
    (packages,) = re.findall(r"apt-get install (.*)", STAGES["train"])
    assert {"g++", "libibverbs1", "ibverbs-providers"} <= set(packages.split())
    assert re.search(
        r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=\S+/usr/local/nvidia/bin$", STAGES["train"], re.M
    )


def extras(stage):
    (names,) = re.findall(r'--constraint /opt/lock.txt[ \\\n]+"/opt/source\[(.*)\]"', STAGES[stage])
    return set(names.split(","))


def test_the_training_image_has_every_extra_but_the_developers_and_the_servers_image_only_its_own():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras("train") == declared.keys() - {"dev", "cpu", "cuda"} | {"$STACK"}
    assert extras("serve") == {"serve"} and "apt-get" not in STAGES["base"] + STAGES["serve"]
    assert "--requirement" not in str(STAGES)  # a lock lists the developers' packages too


def test_no_image_runs_as_root():
    assert all(re.findall("^USER (.*)", STAGES[name], re.M) == ["1000"] for name in ("serve", "train"))
