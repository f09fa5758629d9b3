"""The RayJob that runs an attempt: a copy of a suspended one, the template. There is one copy at a time."""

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
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_ENDS = ("Complete", "Failed", "ValidationFailed")
Object = dict[str, Any]


class _Unavailable(Error):
    """The API server did not answer, or is overloaded."""


class RayJob:
    def __init__(self, template: str) -> None:
        if not (found := _call("GET", template)):
            raise UserError(f"TEMPLATE: there is no RayJob {template}. Apply the whole overlay.")
        self._template, self.name = found, template.replace("-template", "", 1)
        if self.name == template:
            raise UserError(
                f'TEMPLATE: the name "{template}" must contain "-template". Each attempt runs under the name without '
                "it."
            )
        self._pause = float(os.environ.get("POLL_SECONDS", 15))

    def inherited(self) -> tuple[Attempt, bool] | None:
        """The attempt that an earlier scheduler started from this template, and whether it has ended."""
        found, uid = _call("GET", self.name), self._template["metadata"]["uid"]
        if not found or all(each["uid"] != uid for each in found["metadata"].get("ownerReferences", [])):
            return None
        (text,) = (each["value"] for each in _head_environment(found["spec"]) if each["name"] == VARIABLE)
        return Attempt.parse(text), _has_ended(found)

    def start(self, attempt: Attempt) -> None:
        """Replaces the previous copy. The template owns the copy, so deleting the template deletes both."""
        while _call("DELETE", self.name):
            time.sleep(self._pause)
        template, kind = self._template["metadata"], {key: self._template[key] for key in ("apiVersion", "kind")}
        spec = json.loads(json.dumps(self._template["spec"])) | {"suspend": False}
        _head_environment(spec).append({"name": VARIABLE, "value": str(attempt)})
        owner = kind | {"name": template["name"], "uid": template["uid"]}
        metadata = {"name": self.name, "labels": template["labels"], "ownerReferences": [owner]}
        _call("POST", "", kind | {"metadata": metadata, "spec": spec})

    def wait(self) -> Object | None:
        """Gives the status with which the copy has ended, or None if someone deleted it."""
        while True:
            try:
                found = _call("GET", self.name)
                if not found or _has_ended(found):
                    return found["status"] if found else None
            except _Unavailable as error:  # as during an upgrade, which the job itself does not notice
                log.warning("%s", error)
            time.sleep(self._pause)


def _has_ended(rayjob: Object) -> bool:
    return rayjob.get("status", {}).get("jobDeploymentStatus") in _ENDS


def _head_environment(spec: Object) -> list[Object]:
    return spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0].setdefault("env", [])


def _call(method: str, name: str, body: Object | None = None) -> Object | None:
    """None if there is no such RayJob. The token is read each time, since Kubernetes replaces it every hour."""
    account = Path(os.environ.get("ACCOUNT_FOLDER", _ACCOUNT))
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    namespace, token = ((account / file).read_text().strip() for file in ("namespace", "token"))
    path = f"apis/ray.io/v1/namespaces/{namespace}/rayjobs/{name}".rstrip("/")
    request = Request(
        f"https://{f'[{host}]' if ':' in host else host}:{port}/{path}",
        json.dumps(body).encode() if body else None,
        {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        method=method,
    )
    trusting = HTTPSHandler(context=ssl.create_default_context(cafile=account / "ca.crt"))
    try:
        with build_opener(ProxyHandler({}), trusting).open(request, timeout=60) as response:
            return dict(json.load(response))
    except HTTPError as error:
        if error.code == HTTPStatus.NOT_FOUND and name:
            return None
        may_pass = error.code == HTTPStatus.TOO_MANY_REQUESTS or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR
        raise (_Unavailable if may_pass else Error)(f"{method} {path}: {error.read().decode()}") from error
    except OSError as error:
        raise _Unavailable(f"{method} {path}: {error}") from error
