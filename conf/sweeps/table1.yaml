# The paper's Table 1: ALIVE against random masking, R-Zero and PretrainZero.
#   alive sweep table1 mine.yaml --cluster cluster.yaml --gpus 16 --dry-run
# docs/guides/tables.md says what it needs. The figures under `paper` are the paper's, not ours.
dir: runs/table1
steps: 2048
settings:
  data: {preset: wikipedia}
  teacher: {model: moonshotai/Kimi-K2-Instruct}    # the paper's; teacher.url is yours to give
  eval: {stop_on_decline: false}                   # A row that makes the model worse is a result too.
backbones:
  qwen3-4b: {label: Qwen3-4B-Base, inherits: qwen3-4b}
  qwen3-8b: {label: Qwen3-8B-Base, inherits: qwen3-8b}
  qwen3-30b-a3b: {label: Qwen3-30B-A3B-Base, inherits: qwen3-30b-a3b-base}
rows:
  random-masking: {label: Rand., inherits: random-masking}
  r-zero:
    label: R-Zero
    inherits: r-zero
    steps: 60
    settings:    # So few steps are its length only with its own batch and rate.
      selfplay: {documents_per_step: 128, tasks_per_document: 4, solutions_per_task: 5}
      optimizer: {lr: 1.0e-6}
  pretrainzero: {label: PretrainZero, inherits: pretrainzero, steps: 2000}
  alive-self: {label: ALIVE-Self, inherits: paper}
  alive-external: {label: ALIVE-External, inherits: external}
  default: {label: ALIVE (our default), optional: true}
tables:
  Table 1:
    benchmarks: [mmlu-pro, supergpqa, bbeh, math500, gsm8k, aime24]
    notes:
      - The paper took some of its baselines' figures from the papers on R-Zero and PretrainZero.
      - As shipped, R-Zero has its source's 60 steps, batch and rate, and PretrainZero its source's 2,000 steps.
    paper:
      qwen3-4b:
        base: [51.94, 26.32, 8.67, 73.30, 86.30, 0.00]
        random-masking: [55.21, 29.10, 9.45, 74.80, 87.50, 10.00]
        r-zero: [55.47, 27.55, 10.42, 79.60, 92.12, 13.40]
        pretrainzero: [60.37, 32.28, 12.68, 79.10, 92.90, 13.30]
        alive-self: [62.79, 34.39, 14.00, 83.80, 92.72, 13.44]
        alive-external: [63.15, 34.82, 14.56, 81.45, 94.09, 15.73]
      qwen3-8b:
        base: [59.19, 31.12, 10.49, 70.10, 91.50, 10.00]
        random-masking: [61.59, 34.19, 12.96, 79.20, 93.80, 13.30]
        r-zero: [61.53, 31.38, 10.60, 82.00, 94.09, 15.40]
        pretrainzero: [64.28, 34.46, 14.67, 81.90, 93.50, 20.00]
        alive-self: [66.82, 36.90, 16.35, 83.80, 96.06, 24.06]
        alive-external: [66.92, 36.85, 16.39, 84.20, 95.07, 23.85]
      qwen3-30b-a3b:
        base: [58.79, 33.73, 10.51, 74.70, 91.10, 16.36]
        random-masking: [59.57, 36.33, 12.99, 79.20, 82.40, 14.58]
        r-zero: [62.38, 34.69, 11.00, 82.20, 94.31, 15.60]
        pretrainzero: [64.59, 36.58, 14.91, 81.70, 94.40, 17.40]
        alive-self: [67.02, 38.44, 16.97, 83.00, 95.53, 19.69]
        alive-external: [67.15, 39.20, 16.79, 84.50, 95.83, 19.38]
