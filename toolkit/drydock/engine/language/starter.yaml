summary: Say in one line what this procedure is for.
params:
  function: {type: function, help: The worker function to hold still.}
  command: {type: command, help: What to do while no job of it runs.}
steps:
  - id: record
    why: The function may be disabled on purpose, and must end as it was found.
    record: {function: "{{ function }}"}
  - id: fence
    why: No job may start while the work is under way.
    set_enabled: {function: "{{ function }}", value: false}
  - id: drain
    drain: {function: "{{ function }}", timeout: 5m}
    if_wrong: The jobs named above are still running. Wait and resume, or cancel them.
  - id: work
    shell: {command: "{{ command }}", timeout: 10m}
  - id: restore
    restore: {from: record}
