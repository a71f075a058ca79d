"""A feature set: numbers about a schedule, to which Loopwright fits its trees.

loopwright compare softmax_float32_8192x3072 --strategies beam --models examples/own_features.py:launch_shape,learned
"""


def launch_shape(schedule):
    launches = schedule.plan.launches
    largest = max(launches, key=lambda launch: launch.blocks * launch.threads)
    reads = [read for statement in largest.statements for read in statement.reads]
    return {
        "launches": len(launches),
        "blocks_an_sm": largest.blocks / schedule.target.sms,
        "threads": largest.threads,
        "shared_bytes": largest.shared_bytes,
        "widest_read": max((read.width for read in reads), default=0),
        "statements": len(largest.statements),
    }
