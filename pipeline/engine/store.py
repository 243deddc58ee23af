"""A dataset's builds, and which variant uses which.

A build is found by its fingerprint, never by its folder's name. The default variant's builds are
named `<stage>`; any other that would clash is named `<stage>-<fingerprint>`. A replacement is built
beside the build it replaces. Nothing is deleted or renamed until a whole run has succeeded, and no
other is at work.
"""

import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from hopmill.files import TEMPORARY_SUFFIX, if_writable, rename
from pipeline.engine.builds import RECORD_NAME, Build, Identity, WritableBuild
from pipeline.engine.presence import Presence
from pipeline.engine.records import read_record, write_record

CLAIMS_NAME = "variants.json"
DEFAULT_VARIANT = ""
UNKNOWN_VARIANT = "."  # No variant can have this name.


class Claim(BaseModel):
    """The builds of one stage that one variant holds on to."""

    current: str | None = None  # The fingerprint of the build that it last finished a run with.
    started: list[str] = []  # Those of the builds that it has started since.
    # Whether the variant's latest run wanted `started[-1]` and not `current`. If so, `clean` keeps
    # that build, for a run to resume.
    is_pending: bool = False


class Claims(BaseModel):
    by_variant: dict[str, dict[str, Claim]] = {}


class Store:
    def __init__(
        self,
        path: Path,
        build_names: Collection[str],
        variant: str | None,
        presence: Presence,
        scratch: Path | None = None,
    ) -> None:
        self.path, self.presence, self._scratch = path, presence, scratch
        self._build_names, self._variant = build_names, variant or DEFAULT_VARIANT
        self.builds: dict[str, WritableBuild] = {}
        self._read()

    def has_any(self, stage: str) -> bool:
        return any(build.name == stage for build in self.builds.values())

    def find(self, identity: Identity) -> Build | None:
        return self.builds.get(identity.fingerprint)

    def previous(self, stage: str) -> Build | None:
        """The build that this variant last finished with or, failing that, last started."""
        claim = self.variant_claims.get(stage, Claim())
        candidates = [claim.current, *reversed(claim.started)]
        return next((self.builds[key] for key in candidates if key in self.builds), None)

    def claim(self, identity: Identity) -> WritableBuild:
        """The build with this identity, new if need be."""
        key = identity.fingerprint
        if key in self.builds and self._holds(identity):
            return self.builds[key]
        with self.presence.records_locked():
            self._read()
            if not self._holds(identity):
                claim = self.variant_claims.setdefault(identity.stage, Claim())
                claim.is_pending = key != claim.current
                claim.started = [other for other in claim.started if other != key]
                if claim.is_pending:
                    claim.started.append(key)
                self.save_claims()
            if key not in self.builds:
                path = self.path / identity.stage
                if Build.open(path) is not None:
                    path = self._long_path(identity)
                if path.exists():
                    _delete_build(path)
                self.builds[key] = WritableBuild.create(path, identity, self._scratch)
        return self.builds[key]

    @contextmanager
    def writing(self, build: WritableBuild, wait: bool) -> Iterator[None]:
        """One run at a time writes a variant's stage. Another variant's waits, to share it."""
        stage = build.name
        what = f"The stage {stage} of {self.path.parent.name}"
        with (
            self.presence.lock(f"{stage}@{self._variant}", what, wait),
            self.presence.lock(f"{stage}-{build.fingerprint}", what.replace("The", "the", 1), True),
        ):
            build.refresh()
            yield

    def commit(self, builds: Mapping[str, Build], is_last: bool) -> None:
        """Make these the variant's builds. The records must be locked."""
        self._read()
        before = self.claims.model_copy(deep=True)
        for stage, build in builds.items():
            claim = self.variant_claims.setdefault(stage, Claim())
            if claim.current != build.fingerprint:
                # Another run of this variant may have started one that it still needs.
                others = [key for key in claim.started if key != build.fingerprint and not is_last]
                self.variant_claims[stage] = Claim(current=build.fingerprint, started=others)
        for stage, claim in self.claims.by_variant.get(UNKNOWN_VARIANT, {}).items():
            if stage in builds and builds[stage].fingerprint in claim.started:
                claim.started.remove(builds[stage].fingerprint)
        if self.claims != before:
            self.save_claims()

    def is_shared(self, build: Build) -> bool:
        """Whether another variant has finished with this build."""
        stage = build.name
        others = (
            claims
            for claims in self.claims.by_variant.values()
            if claims is not self.variant_claims
        )
        return any(claims.get(stage, Claim()).current == build.fingerprint for claims in others)

    def tidy(self, kept: Collection[str]) -> None:
        """Delete the builds that no variant holds. No other run may be at work.

        Those whose fingerprints are in `kept` stay all the same, with their scratch.
        """
        held = set(kept) | {
            key
            for claims in self.claims.by_variant.values()
            for claim in claims.values()
            for key in (claim.current, *claim.started)
        }
        self.builds = {key: build for key, build in self.builds.items() if key in held}
        for folder in set(self.folders()) - {build.path for build in self.builds.values()}:
            _delete_build(folder)
        for folder in (self.path, *(build.path for build in self.builds.values())):
            for path in folder.glob(f".*{TEMPORARY_SUFFIX}"):
                path.unlink()
        for stage, claim in self.claims.by_variant.get(DEFAULT_VARIANT, {}).items():
            if claim.current in self.builds:
                with if_writable():  # Even a new name can take room on a full disk.
                    self._give_plain_name(self.builds[claim.current], self.path / stage)
        if self._scratch is not None and self._scratch.exists():
            self._tidy_scratch(self._scratch, kept)

    def save_claims(self) -> None:
        write_record(self.path / CLAIMS_NAME, self.claims)

    def folders(self) -> list[Path]:
        pattern = re.compile(rf"({'|'.join(self._build_names)})(-[0-9a-f]{{16}})?")
        return sorted(path for path in self.path.glob("*") if pattern.fullmatch(path.name))

    def _tidy_scratch(self, scratch: Path, kept: Collection[str]) -> None:
        """Nobody comes back to a node to clean its disk, so only unfinished work stays there."""
        for folder in scratch.iterdir():
            build = self.builds.get(folder.name.rpartition("-")[2])
            if build is None or (build.record.finished and build.fingerprint not in kept):
                if build is not None:
                    with if_writable():
                        build.free([build.array(array.name) for array in folder.iterdir()])
                shutil.rmtree(folder)
        if not any(scratch.iterdir()):
            scratch.rmdir()

    def _read(self) -> None:
        found = (WritableBuild.open(folder, self._scratch) for folder in self.folders())
        builds = {build.fingerprint: build for build in found if build is not None}
        self.builds = {key: self.builds.get(key, build) for key, build in builds.items()}
        self.claims = read_record(self.path / CLAIMS_NAME, Claims) or self._claims_of_all()
        self.variant_claims = self.claims.by_variant.setdefault(self._variant, {})

    def _claims_of_all(self) -> Claims:
        """When the record is lost, no build may be deleted for want of a claim."""
        claims: dict[str, Claim] = {}
        for key, build in self.builds.items():
            claims.setdefault(build.name, Claim()).started.append(key)
        return Claims(by_variant={UNKNOWN_VARIANT: claims} if claims else {})

    def _holds(self, identity: Identity) -> bool:
        claim = self.variant_claims.get(identity.stage, Claim())
        return identity.fingerprint == (claim.started[-1] if claim.is_pending else claim.current)

    def _give_plain_name(self, build: Build, plain: Path) -> None:
        if build.path == plain:
            return
        for other in self.builds.values():
            if other.path == plain:
                rename(plain, self._long_path(other.record.identity))
                other.path = self._long_path(other.record.identity)
        rename(build.path, plain)
        build.path = plain

    def _long_path(self, identity: Identity) -> Path:
        return self.path / f"{identity.stage}-{identity.fingerprint}"


def _delete_build(path: Path) -> None:
    # Without its record, whatever a crash leaves of the folder is no build.
    (path / RECORD_NAME).unlink(missing_ok=True)
    shutil.rmtree(path)
