"""What the images must hold. No test builds one."""

import re

from tests.k8s.manifests import ROOT

STAGES = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM |\Z)", (ROOT / "Dockerfile").read_text(), re.M | re.S))


def test_the_training_image_can_compile_and_finds_the_driver_on_gke_and_infiniband():
    assert list(STAGES)[-1] == "train"  # which `docker build` makes by default
    (packages,) = re.findall(r"apt-get install (.*)", STAGES["train"])
    assert {"g++", "libibverbs1", "ibverbs-providers"} <= set(packages.split())
    assert re.search(
        r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=\S+/usr/local/nvidia/bin$", STAGES["train"], re.M
    )


def test_the_servers_image_installs_only_its_extra_and_no_image_runs_as_root():
    (installed,) = re.findall(r"(?:pip|apt-get) install (.*)", STAGES["base"] + STAGES["serve"])
    assert installed == '--constraint /opt/lock.txt "/opt/source[serve]"'
    assert all(re.findall("^USER (.*)", STAGES[name], re.M) == ["1000"] for name in ("serve", "train"))
