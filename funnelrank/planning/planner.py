"""Makes the plan from a job and its profile. It opens no file.

A new check of the rows is called from `_label_findings` or `_feature_findings`. A new default that depends on the data
is decided in `make_plan`, and is stored with the run as a part of its job, its encoding or its order.
"""

from collections.abc import Iterator, Mapping

from funnelrank.job.schema import Job
from funnelrank.parquet.roles import ColumnRole, stored_definitions, stored_roles
from funnelrank.planning.checks import features, footers, funnel, rates, tables
from funnelrank.planning.checks.leaks import find_leaks
from funnelrank.planning.encoded_samples import EncodedSamples, encode_samples
from funnelrank.planning.findings import Finding, noting
from funnelrank.planning.fitting.fit import fit_features, fit_to_labels
from funnelrank.planning.fitting.labels import fit_label_means
from funnelrank.planning.fitting.null_labels import with_null_rules
from funnelrank.planning.order import choose_order
from funnelrank.planning.plan import Plan
from funnelrank.planning.profiling.profile import Profile
from funnelrank.planning.scan import Scan
from funnelrank.planning.warm_start import plan_warm_start


def make_plan(scan: Scan, profile: Profile) -> tuple[Plan | None, list[Finding]]:
    """Returns the plan, and all that was found wrong with the rows. The plan is None only if a finding is an error.

    The labels and the features are planned apart, so that an error in one does not hide the other's findings.
    """
    scan = scan.with_holdout(profile.holdout)
    job = scan.job
    findings = list(profile.findings)

    label_means = None
    if profile.labels:
        findings += _label_findings(job, profile)
        with noting(findings, "label"):
            job, null_findings = with_null_rules(job, profile.sample)
            findings += null_findings
            label_means = fit_label_means(job, profile.labels, profile.sample)

    if not profile.features or profile.vocabularies is None:
        return None, findings
    with noting(findings, "schema"):
        findings += footers.differing_schemas(job, profile.features.column_names, scan.train, scan.valid)
        roles = stored_roles(scan.train)
        findings += rates.rates_of_the_group(job, profile.features.column_names, roles)
        plain = fit_features(profile.features, profile.sample, profile.vocabularies)
        samples = encode_samples(job, plain, profile, with_labels=label_means is not None)
        findings += _feature_findings(samples, roles)
        if label_means is None:
            return None, findings

        findings += find_leaks(job, plain, samples.train)
        source = profile.features.source
        encoding, decisions = fit_to_labels(job, samples, label_means, source)
        encoding = encoding.model_copy(update={"definitions": stored_definitions(scan.train)})
        findings += tables.large_tables(encoding)
        warm_start = plan_warm_start(job, encoding, scan.train, source) if source else None
        order = choose_order(job, encoding, profile, decisions)
        return Plan(scan.run, job, scan.train, scan.valid, encoding, order, warm_start, decisions), findings
    return None, findings


def _label_findings(job: Job, profile: Profile) -> Iterator[Finding]:
    assert profile.labels
    yield from funnel.orphans(job, profile.labels)
    if profile.valid_sample and profile.valid_labels:
        yield from funnel.one_class(job, profile.valid_labels, profile.valid_sample)


def _feature_findings(samples: EncodedSamples, roles: Mapping[str, ColumnRole]) -> Iterator[Finding]:
    yield from features.empty_features(samples.encoding, samples.train)
    yield from tables.small_tables(samples.encoding, samples.train, samples.share)
    if samples.valid:
        yield from features.shifts(samples.encoding, samples.train, samples.valid, roles)
        yield from features.shared_rows(samples.train, samples.valid, samples.share)
