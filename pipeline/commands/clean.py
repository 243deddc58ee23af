"""`pipeline clean`: frees scratch and stale work, and finished stages only when they are named."""

from typing import Any

from hopmill.errors import InputError
from hopmill.files import allocated_bytes
from hopmill.layout import outdated_marker
from hopmill.sizes import format_bytes
from pipeline.engine.builds import Build
from pipeline.engine.bundles import remove_bundle, sweep
from pipeline.engine.published import checked_path
from pipeline.engine.store import UNKNOWN_VARIANT, Claim, Store
from pipeline.job import Job, Request, choose_budget
from pipeline.stages.base import TRAINING_SUFFIX


def clean(request: Request, unfinished_too: bool) -> dict[str, Any]:
    job = Job(request, choose_budget(request, is_run=False))
    folder = job.dataset.folder
    if not folder.store.is_dir():
        raise InputError(f"{folder.path} holds no store, so there is nothing to clean.")
    places = [folder.store, folder.bundles, *filter(None, [job.scratch])]
    with job.runs.alone():
        before_bytes, store = sum(map(allocated_bytes, places)), job.open_store()
        if job.dataset.source is None and "ingest" in request.stages:
            raise InputError("The raw files are gone, so ingest has the only copy. It was kept.")
        for build in store.builds.values():
            build.sweep()
            if build.record.finished:
                build.free(_scratch_of(build, job))
        _drop_stale(store, unfinished_too)
        removed = _drop_named(job, store, request)
        store.tidy()
        sweep(folder.bundles, store.builds)
        store.save_claims()  # Last, as the disk may have been full.
        freed_bytes = max(before_bytes - sum(map(allocated_bytes, places)), 0)
    unfinished = [build for build in store.builds.values() if not build.record.outcome]
    return {
        "dataset": folder.name,
        "variant": request.variant,
        "freed_bytes": freed_bytes,
        "removed": removed,
        "unfinished": {build.path.name: sum(build.disk_bytes()) for build in unfinished},
    }


def render(report: dict[str, Any]) -> str:
    removed = f", and removed {', '.join(report['removed'])}" if report["removed"] else ""
    if removed and report["variant"]:
        removed += f" of the variant {report['variant']}"
    kept = (
        f"Kept {name}, of {format_bytes(size_bytes)}, which a run can resume. To remove it, add "
        "--unfinished."
        for name, size_bytes in report["unfinished"].items()
    )
    return "\n".join([f"Freed {format_bytes(report['freed_bytes'])}{removed}.", *kept])


def _scratch_of(build: Build, job: Job) -> list[str]:
    # Without the raw files, what ingest holds could never be rebuilt.
    is_only_copy = build.record.identity.stage == "ingest" and job.dataset.source is None
    return [] if is_only_copy else build.scratch_arrays


def _drop_stale(store: Store, unfinished_too: bool) -> None:
    """A build that was started is stale once its variant has finished a run without it."""
    for variant, claims in store.claims.by_variant.items():
        for claim in claims.values():
            # Otherwise the last is kept, as a run may yet resume it.
            keeps_all = variant == UNKNOWN_VARIANT
            claim.started = claim.started if keeps_all else claim.started[-1:] * claim.is_pending
            if unfinished_too:
                builds = filter(None, map(store.builds.get, claim.started))
                claim.started = [build.fingerprint for build in builds if build.record.outcome]
                claim.is_pending &= bool(claim.started)


def _drop_named(job: Job, store: Store, request: Request) -> list[str]:
    removed = []
    for stage in job.stages:
        if stage.name.removesuffix(TRAINING_SUFFIX) in request.stages:
            for name in (stage.name, stage.name + TRAINING_SUFFIX):
                if store.mine.pop(name, Claim()) != Claim():
                    removed.append(name)
            if path := stage.bundle_path:
                remove_bundle(path)
                outdated_marker(path).unlink(missing_ok=True)
                checked_path(path).unlink(missing_ok=True)
    return removed
