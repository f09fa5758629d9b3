"""The RayJob that runs an attempt: a copy of a suspended one, the template. There is one copy at a time."""

import copy
import json
import logging
import os
import ssl
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from funnelrank.errors import Error, UserError
from funnelrank.kubernetes.attempt import VARIABLE, Attempt

log = logging.getLogger(__name__)
_SERVICE_ACCOUNT_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
_FINAL_STATUSES = ("Complete", "Failed", "ValidationFailed")
_JOB_ANNOTATION = "funnelrank/job-uid"
JsonObject = dict[str, Any]


class _Unavailable(Error):
    """The API server did not answer, or is overloaded."""


class RayJob:
    """Starts and watches the copy of a template, through the Kubernetes API.

    A copy belongs to the Job whose scheduler started it. Another Job may have other settings, or be a day later, so
    the copy's result says nothing about that Job's work.
    """

    def __init__(self, template_name: str, job_uid: str) -> None:
        template = _call_api("GET", template_name)
        if not template:
            raise UserError(f"TEMPLATE: there is no RayJob {template_name}. Apply the whole overlay.")
        self._template = template
        self._job_uid = job_uid
        self.name = template_name.replace("-template", "", 1)
        if self.name == template_name:
            raise UserError(
                f'TEMPLATE: the name "{template_name}" must contain "-template". Each attempt runs under the name '
                "without it."
            )
        self._poll_seconds = float(os.environ.get("POLL_SECONDS", 15))

    def own_attempt(self) -> tuple[Attempt | None, bool]:
        """Returns the attempt that an earlier pod of this Job started, and whether it has ended.

        If there is no such attempt, it returns `(None, True)`.
        """
        rayjob = _call_api("GET", self.name)
        if not rayjob or not self._is_own(rayjob):
            return None, True
        environment = _head_environment(rayjob["spec"])
        (text,) = [variable["value"] for variable in environment if variable["name"] == VARIABLE]
        return Attempt.parse(text), _has_ended(rayjob)

    def start(self, attempt: Attempt) -> None:
        """Waits for the previous copy to end, and replaces it with one that runs the attempt.

        The template owns the copy, so deleting the template deletes both.
        """
        self._remove_previous()
        spec = copy.deepcopy(self._template["spec"])
        spec["suspend"] = False
        _head_environment(spec).append({"name": VARIABLE, "value": str(attempt)})
        type_meta = {key: self._template[key] for key in ("apiVersion", "kind")}
        template_metadata = self._template["metadata"]
        owner = type_meta | {"name": template_metadata["name"], "uid": template_metadata["uid"]}
        metadata = {"name": self.name, "labels": template_metadata["labels"], "ownerReferences": [owner]}
        metadata["annotations"] = {_JOB_ANNOTATION: self._job_uid}
        _call_api("POST", "", type_meta | {"metadata": metadata, "spec": spec})

    def wait(self) -> JsonObject | None:
        """Waits for this Job's copy to end. Returns its final status, or None if someone deleted or replaced it."""
        while True:
            rayjob = self._read()
            if not rayjob or not self._is_own(rayjob):
                return None
            if _has_ended(rayjob):
                return rayjob["status"]
            time.sleep(self._poll_seconds)

    def _remove_previous(self) -> None:
        """Returns once there is no copy. One that is running is left to end by itself."""
        rayjob = self._read()
        if rayjob and not _has_ended(rayjob):
            log.info("Waiting for the RayJob %s, which another Job started. Delete it to stop it now.", self.name)
        while rayjob:
            if _has_ended(rayjob):
                _call_api("DELETE", self.name)
            time.sleep(self._poll_seconds)
            rayjob = self._read()

    def _read(self) -> JsonObject | None:
        """Returns the copy, if there is one. It waits out an API server that is away, as during an upgrade."""
        while True:
            try:
                return _call_api("GET", self.name)
            except _Unavailable as error:
                log.warning("%s", error)
            time.sleep(self._poll_seconds)

    def _is_own(self, rayjob: JsonObject) -> bool:
        return rayjob["metadata"].get("annotations", {}).get(_JOB_ANNOTATION) == self._job_uid


def _has_ended(rayjob: JsonObject) -> bool:
    return rayjob.get("status", {}).get("jobDeploymentStatus") in _FINAL_STATUSES


def _head_environment(spec: JsonObject) -> list[JsonObject]:
    """Returns the head container's own list of environment variables, which is added to the spec if it is absent."""
    return spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0].setdefault("env", [])


def _call_api(method: str, name: str, body: JsonObject | None = None) -> JsonObject | None:
    """Sends a request about the named RayJob. Returns the API server's response, or None if there is no such RayJob.

    The token is read each time, since Kubernetes replaces it every hour.
    """
    account = Path(os.environ.get("ACCOUNT_FOLDER", _SERVICE_ACCOUNT_FOLDER))
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ["KUBERNETES_SERVICE_PORT"]
    if ":" in host:  # an IPv6 address
        host = f"[{host}]"
    namespace = (account / "namespace").read_text().strip()
    token = (account / "token").read_text().strip()
    path = f"apis/ray.io/v1/namespaces/{namespace}/rayjobs/{name}".rstrip("/")
    request = Request(
        f"https://{host}:{port}/{path}",
        json.dumps(body).encode() if body else None,
        {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        method=method,
    )
    https_handler = HTTPSHandler(context=ssl.create_default_context(cafile=account / "ca.crt"))
    try:
        with build_opener(ProxyHandler({}), https_handler).open(request, timeout=60) as response:
            return dict(json.load(response))
    except HTTPError as error:
        if error.code == HTTPStatus.NOT_FOUND and name:
            return None
        is_transient = error.code == HTTPStatus.TOO_MANY_REQUESTS or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR
        error_class = _Unavailable if is_transient else Error
        raise error_class(f"{method} {path}: {error.read().decode()}") from error
    except OSError as error:
        raise _Unavailable(f"{method} {path}: {error}") from error
