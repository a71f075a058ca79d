"""What is computed (pipelines) and how (schedules and their plans).

`tracing` turns a NumPy function into a `Pipeline` of stages, made of `expr` and `index` values. A `Schedule` applies
`steps` to one `Nest` a stage, and `planning` turns the nests into a `Plan`, in which every choice is made.
"""
