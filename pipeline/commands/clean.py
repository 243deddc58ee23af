"""`pipeline clean`: frees scratch and stale work, and finished stages only when they are named."""

import errno
from collections.abc import Collection
from typing import Any

from hopmill.errors import InputError
from hopmill.files import FULL_DISK_ERRORS, allocated_bytes, if_writable
from hopmill.layout import outdated_marker
from hopmill.progress import say
from hopmill.sizes import format_bytes
from pipeline.engine.bundles import remove_bundle, sweep
from pipeline.engine.published import checked_path
from pipeline.engine.store import UNKNOWN_VARIANT, Claim, Store
from pipeline.job import Job, Request, choose_budget
from pipeline.only_copies import only_copies
from pipeline.stages.base import TRAINING_SUFFIX


def clean(request: Request, unfinished_too: bool) -> dict[str, Any]:
    job = Job(request, choose_budget(request, is_run=False))
    folder = job.dataset.folder
    if not folder.store.is_dir():
        raise InputError(f"{folder.path} holds no store, so there is nothing to clean.")
    places = [folder.store, folder.bundles, *filter(None, [job.scratch])]
    with job.runs.alone():
        before_bytes, store = sum(map(allocated_bytes, places)), job.open_store()
        kept = only_copies(job.dataset, store)
        _check_named(job, store, request, kept)
        _drop_stale(store, unfinished_too)
        removed = _drop_named(job, store, request)
        store.tidy(kept)
        sweep(folder.bundles, store.builds)
        _free_scratch(store, kept)
        freed_bytes = max(before_bytes - sum(map(allocated_bytes, places)), 0)
    unfinished = [b for key, b in store.builds.items() if not b.record.outcome and key not in kept]
    return {
        "dataset": folder.name,
        "variant": request.variant,
        "freed_bytes": freed_bytes,
        "removed": removed,
        "unfinished": {build.path.name: sum(build.disk_bytes()) for build in unfinished},
        "only_copies": sorted(store.builds[key].path.name for key in kept),
    }


def render(report: dict[str, Any]) -> str:
    removed = f", and removed {', '.join(report['removed'])}" if report["removed"] else ""
    if removed and report["variant"]:
        removed += f" of the variant {report['variant']}"
    kept = [
        f"Kept {name}, of {format_bytes(size_bytes)}, which a run can resume. To remove it, add "
        "--unfinished."
        for name, size_bytes in report["unfinished"].items()
    ]
    if names := ", ".join(report["only_copies"]):
        kept.append(f"Kept all of {names}, which the raw files as they are now could not rebuild.")
    return "\n".join([f"Freed {format_bytes(report['freed_bytes'])}{removed}.", *kept])


def _check_named(job: Job, store: Store, request: Request, kept: Collection[str]) -> None:
    for stage, claim in store.mine.items():
        if stage.removesuffix(TRAINING_SUFFIX) not in request.stages:
            continue
        for key in kept:
            if key in (claim.current, *claim.started) and not store.is_shared(store.builds[key]):
                raise InputError(
                    f"{stage} has the only copy of its data, as raw files have gone or changed. "
                    "Nothing was removed. Restore them, or first run the pipeline on the new ones. "
                    f"To be rid of the data for good, delete {store.path} and "
                    f"{job.dataset.folder.bundles}."
                )


def _free_scratch(store: Store, kept: Collection[str]) -> None:
    """On a full disk the records can be written only once the files have gone, if at all."""
    finished = [b for key, b in store.builds.items() if b.record.finished and key not in kept]
    for build in store.builds.values():
        build.sweep()
    for build in finished:
        with if_writable():
            build.free(build.scratch_arrays)
    try:
        store.save_claims()
        for build in finished:
            build.free(build.scratch_arrays)
    except OSError as error:
        if error.errno not in (*FULL_DISK_ERRORS, errno.EFBIG):
            raise
        say(
            "The disk is still too full to record what was freed. Nothing is harmed, but `verify` "
            "takes it for missing until this is repeated with some room."
        )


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
