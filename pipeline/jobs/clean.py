"""`pipeline clean`: frees scratch and stale work, and finished stages only when they are named."""

import errno
from collections.abc import Collection
from typing import Any

from hopmill.errors import InputError
from hopmill.files import FULL_DISK_ERRORS, allocated_bytes, if_writable
from hopmill.layout import outdated_marker
from hopmill.progress import say
from pipeline.engine.bundle_writer import remove_bundle, sweep
from pipeline.engine.published import checked_path
from pipeline.engine.store import UNKNOWN_VARIANT, Claim, Store
from pipeline.jobs.job import Job, Request, choose_budget
from pipeline.jobs.only_copies import only_copies


def clean(request: Request, unfinished_too: bool) -> dict[str, Any]:
    job = Job(request, choose_budget(request, is_run=False))
    folder = job.dataset.folder
    if not folder.store.is_dir():
        raise InputError(f"{folder.path} holds no store, so there is nothing to clean.")
    places = [folder.store, folder.bundles, *filter(None, [job.scratch])]
    with job.presence.alone():
        before_bytes, store = sum(map(allocated_bytes, places)), job.open_store()
        kept = only_copies(job, store)
        named = [name for stage in request.stages for name in job.registry.build_names(stage)]
        _check_named(job, store, named, kept)
        _drop_stale(store, unfinished_too)
        removed = _drop_named(job, store, named)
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


def _check_named(job: Job, store: Store, named: Collection[str], kept: Collection[str]) -> None:
    for stage, claim in store.variant_claims.items():
        if stage not in named:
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


def _drop_named(job: Job, store: Store, named: Collection[str]) -> list[str]:
    for stage in job.stages:
        if stage.build_name in named and (path := stage.bundle_path):
            remove_bundle(path)
            outdated_marker(path).unlink(missing_ok=True)
            checked_path(path).unlink(missing_ok=True)
    return [name for name in named if store.variant_claims.pop(name, Claim()) != Claim()]
