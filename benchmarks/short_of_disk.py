"""`pipeline`, as it runs on a disk that has no room for its quickest plan."""

from functools import partial
from unittest import mock

from pipeline.cli import main
from pipeline.stages.base import Context, Disk

if __name__ == "__main__":
    with mock.patch("pipeline.jobs.job.Context", partial(Context, disk=Disk(is_short=True))):
        main()
