"""A dataset's builds, and which variant uses which.

A build is found by its fingerprint, never by its folder's name. The default variant's builds are
named `<stage>`; any other that would clash is named `<stage>-<fingerprint>`. A replacement is built
beside the build it replaces, and nothing is deleted until the whole run has succeeded.
"""

import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from pydantic import BaseModel

from hopmill.files import rename
from pipeline.engine.builds import RECORD_NAME, Build, Identity
from pipeline.engine.records import read_record, write_record


class Claim(BaseModel):
    """The builds of one stage that one variant holds on to."""

    current: str | None = None
    started: list[str] = []


class Claims(BaseModel):
    by_variant: dict[str, dict[str, Claim]] = {}


class Store:
    def __init__(self, path: Path, stages: Collection[str], variant: str | None) -> None:
        self.path = path
        self._stages = stages
        self._is_default = variant is None
        self._claims_path = path / "variants.json"
        self._claims = read_record(self._claims_path, Claims) or Claims()
        self._mine = self._claims.by_variant.setdefault(variant or "", {})
        builds = (Build.open(folder) for folder in self._folders())
        self._builds = {build.fingerprint: build for build in builds if build is not None}

    @property
    def fingerprints(self) -> Collection[str]:
        return self._builds.keys()

    def has_any(self, stage: str) -> bool:
        return any(build.record.identity.stage == stage for build in self._builds.values())

    def find(self, identity: Identity) -> Build | None:
        return self._builds.get(identity.fingerprint)

    def previous(self, stage: str) -> Build | None:
        """The build that this variant last finished with or, failing that, last started."""
        claim = self._mine.get(stage, Claim())
        candidates = [claim.current, *reversed(claim.started)]
        return next((self._builds[key] for key in candidates if key in self._builds), None)

    def claim(self, identity: Identity) -> Build:
        """The build with this identity, new if need be."""
        key, claim = identity.fingerprint, self._mine.setdefault(identity.stage, Claim())
        if key != claim.current and key not in claim.started:
            claim.started.append(key)
            write_record(self._claims_path, self._claims)
        if key not in self._builds:
            path = self.path / identity.stage
            if Build.open(path) is not None:
                path = self._long_path(identity)
            if path.exists():
                _delete(path)
            self._builds[key] = Build.create(path, identity)
        return self._builds[key]

    def commit(self, builds: Mapping[str, Build]) -> None:
        """Make these the variant's builds, and delete those that no variant holds any more."""
        changed = {
            stage: Claim(current=build.fingerprint)
            for stage, build in builds.items()
            if self._mine[stage].current != build.fingerprint
        }
        if changed:
            self._mine.update(changed)
            write_record(self._claims_path, self._claims)

        held = {
            key
            for claims in self._claims.by_variant.values()
            for claim in claims.values()
            for key in (claim.current, *claim.started)
        }
        self._builds = {key: build for key, build in self._builds.items() if key in held}
        for folder in set(self._folders()) - {build.path for build in self._builds.values()}:
            _delete(folder)
        if self._is_default:
            for stage, build in builds.items():
                self._give_plain_name(build, self.path / stage)

    def _give_plain_name(self, build: Build, plain: Path) -> None:
        if build.path == plain:
            return
        for other in self._builds.values():
            if other.path == plain:
                other.path = self._long_path(other.record.identity)
                rename(plain, other.path)
        rename(build.path, plain)
        build.path = plain

    def _long_path(self, identity: Identity) -> Path:
        return self.path / f"{identity.stage}-{identity.fingerprint}"

    def _folders(self) -> list[Path]:
        pattern = re.compile(rf"({'|'.join(self._stages)})(-[0-9a-f]{{16}})?")
        return sorted(path for path in self.path.glob("*") if pattern.fullmatch(path.name))


def _delete(build_path: Path) -> None:
    # Without its record, whatever a crash leaves of the folder is no build.
    (build_path / RECORD_NAME).unlink(missing_ok=True)
    shutil.rmtree(build_path)
