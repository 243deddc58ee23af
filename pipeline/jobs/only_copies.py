"""Which builds could not be made again, because raw files have gone or changed."""

from collections.abc import Collection, Iterator

from pipeline.engine.builds import Build, input_name
from pipeline.engine.store import Store
from pipeline.jobs.job import Job
from pipeline.stages.graph import arrays_of


def only_copies(job: Job, store: Store) -> set[str]:
    """Their fingerprints. Neither they nor their scratch may be deleted.

    They are the ingests that the raw files no longer give, and whatever was made from an array that
    such a build does not hold: edges that were freed, or features that were read in place.
    """
    order = list(job.registry.builds)
    builds = sorted(store.builds.values(), key=lambda build: order.index(build.name))
    found: set[str] = set()
    lost: set[str] = set()  # Outputs, by their fingerprints.
    held: set[str] = set()
    for build in builds:
        identity, outcome = build.record.identity, build.record.outcome
        if build.name == "ingest":
            is_only_copy = outcome is not None and job.dataset.is_only_copy(identity.inputs)
        else:
            is_only_copy = not (lost - held).isdisjoint(_reads(build, builds))
        if is_only_copy:
            found.add(build.fingerprint)
        for name, output in outcome.outputs.items() if outcome else ():
            if _holds(build, name):
                held.add(output)
            elif is_only_copy:
                lost.add(output)
    return found


def _reads(build: Build, builds: Collection[Build]) -> Iterator[str]:
    inputs = build.record.identity.inputs
    yield from inputs.values()
    if build.name == "ppr":  # It copies the features that its coarse nodes had.
        coarsen = (each for each in builds if each.fingerprint in inputs.values())
        yield from (each.record.identity.inputs[input_name("features")] for each in coarsen)


def _holds(build: Build, output: str) -> bool:
    """An output with no arrays by its name, such as the CSR, is a result, and is never freed."""
    arrays = arrays_of(build, output)
    return not any(each.name in build.record.freed or each.absent_chunks() for each in arrays)
