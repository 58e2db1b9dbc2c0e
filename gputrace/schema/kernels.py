"""The attributes of a task that is one kernel or copy in a profiler's trace."""

ROLE_KEY = "kernel.role"  # every such task has it
NAME_KEY = "kernel.name"  # without template and function arguments
OPERATOR_KEY = "kernel.operator"
ANNOTATION_KEY = "kernel.annotation"
PROCESS_GROUP_KEY = "kernel.process_group"  # of a collective, where the trace gives it

COMPUTE, COLLECTIVE, COPY = "compute", "collective", "copy"
