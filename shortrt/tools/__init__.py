"""Compare, inspect, bench, trace and batch: functions that return data."""
