# The paper's Tables 3 and 4: ALIVE against SFT, GRPO and FCP on code, and QuestBench.
#   alive sweep table3 mine.yaml --cluster cluster.yaml --gpus 16 --dry-run
# docs/guides/tables.md says what it needs. The figures under `paper` are the paper's, not ours.
dir: runs/table3
steps: 2048
settings:
  data: {sources: [{preset: swe-smith}, {preset: code-contests}, {preset: numinamath}]}
  teacher: {model: moonshotai/Kimi-K2-Instruct}    # the paper's; teacher.url is yours to give
  eval: {stop_on_decline: false}                   # A row that makes the model worse is a result too.
backbones:
  qwen3-30b-a3b: {label: Qwen3-30B-A3B-Instruct, inherits: qwen3-30b-a3b-instruct}
rows:
  sft: {label: SFT, inherits: sft}
  grpo:
    label: GRPO
    inherits: grpo
    settings: {selfplay: {solver_reward: "megatron_alive.rewards:unit_tests"}}
  fcp:
    label: FCP
    inherits: [fcp-bootstrap, external]
    settings: {selfplay: {feedback: ""}}
  alive-self: {label: ALIVE-Self, inherits: paper}
  alive-external: {label: ALIVE-External, inherits: external}
  default: {label: ALIVE (our default), optional: true}
tables:
  Table 3:
    benchmarks: [livecodebench]
    elsewhere: [SWE-bench Verified]
    notes:
      - The paper names no release of LiveCodeBench, so its figures may be of other problems.
      - GRPO leaves out SWE-smith, whose tests need Docker.
      - SWE-bench Verified needs Docker, and is scored apart, as docs/guides/code.md describes.
    paper:
      qwen3-30b-a3b:
        base: [54.30, 11.80]
        sft: [55.10, 13.60]
        grpo: [55.40, 14.80]
        fcp: [54.90, 14.00]
        alive-self: [56.00, 17.20]
        alive-external: [55.80, 17.60]
  Table 4:
    benchmarks: [logic-q, planning-q]
    rows: [alive-self, default]
    paper:
      qwen3-30b-a3b:
        base: [40.18, 8.50]
        alive-self: [43.91, 31.35]
