trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_steps: 20
  logger: false
  enable_checkpointing: false
  callbacks:
    - class_path: keepstep_lightning.KeepStep
      init_args:
        auto_microbatch: {grow_after: 1000}
        lockstep: {skip_non_finite: true}
        hang_report: {slow_after: 60}
