"""neighbor2seq for timed rows: hops along the walks that go forward in time."""
