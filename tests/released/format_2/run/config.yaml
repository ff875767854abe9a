format_version: 2
written_by:
  packages:
    megatron-alive: 0.1.0
    megatron-core: 0.21.0
    vllm: 0.35.0
    torch: 2.14.0
    transformers: 5.25.1
  commit: 7fd24af5d899454508cbeb383acfed77af77467d-dirty
  fingerprints:
    model: cbe69445f536a400-e71357efb3c7e737
    corpus: d14527ce96a48d78
    benchmark gsm8k: 5fb94d254f115186
  reading: 5
model:
  path: model
  dtype: float32
  float32_head: false
data:
  path: corpus.jsonl
  preset: null
  subset: ''
  split: train
  formats: []
  column: ''
  template: ''
  question: ''
  solution: ''
  answer: ''
  records: ''
  encoding: ''
  sources: []
  max_tokens: 32
  question_in_every_chunk: true
  cache: ''
selfplay:
  documents_per_step: 2
  tasks_per_document: 3
  solutions_per_task: 3
  constructor: policy
  task: span
  votes: 10
  agreement:
  - 0.3
  - 0.8
  solver: policy
  reviewer: policy
  reviews: trusted
  matcher: auto
  solver_reward: paper
  constructor_reward: paper
  replace_repeats: true
  repeat_penalty: 0.0
  hide_target_from_fcp: true
  shuffle_reviews: false
  feedback: ''
  random_words: 5
  temperature: 1.0
  top_p: 1.0
  mask: _
  max_masked_share: 0.5
  max_occurrences: 0
  case_sensitive: null
  long_target_tokens: 16
  score_weight_long: 1.0
  score_weight_short: 0.6
prompts:
  style: auto
  plain_format: '{prompt}


    Response:

    '
  system: ''
  thinking: null
  constructor:
    template: 'Pick: {document}'
    examples: []
    reply_start: ''
    pattern: ([a-dA-D])
    stop:
    - </span>
    max_tokens: 32
  solver:
    template: 'Fill: {query}'
    examples: []
    reply_start: ''
    pattern: ([a-dA-D])
    stop:
    - </answer>
    max_tokens: 32
  reviewer:
    template: '{solution} or {target}?'
    examples: []
    reply_start: ''
    pattern: ([01])
    stop:
    - </score>
    max_tokens: 48
  fcp:
    template: 'Fill: {query} {critique}'
    feedback_first: false
    prefix: '<EF>{critique}</EF>

      '
  question: '{question}


    Answer: {mask}'
  given_solution: '{solution}

    <answer>{answer}</answer>'
  solution_hint: '


    This solution is right:

    {solution}


    Now give your own.'
  critique_hint: '


    An earlier attempt got this review:

    {critique}


    Now give a right solution.'
objective:
  terms:
  - constructor
  - solver
  - fcp
  turns: null
  averaging: auto
  divide_by_deviation: true
  drop_unsolved: false
  algorithm: gspo
  loss: null
  entropy_bonus: 0.0
  clip_low: 0.0003
  clip_high: 0.0004
  updates_per_step: 2
  fcp_weight: 0.5
  distill_weight: 1.0
  constructor_kl: 0.0
  solver_kl: 0.0
  kl_cap: null
  slow_rate: 0.01
  importance_weights: false
  token_band: null
  sequence_band: null
  load_balancing: 0.0
  filter_groups: false
  max_rounds: 4
  shuffle_advantages: false
optimizer:
  lr: 0.001
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.01
  beta1: 0.9
  beta2: 0.999
  epsilon: 1.0e-05
  max_grad_norm: 1.0
  max_skipped_updates: 3
  offload: false
parallel:
  tensor: 2
  pipeline: 1
  expert: 2
  data: 1
actor:
  row_tokens: 8192
  recompute: false
  kernels: auto
  compile: auto
  dispatcher: alltoall
  overlap_communication: false
  replay_routing: false
  freeze_router: false
  timeout_seconds: 900.0
lora:
  rank: 0
  alpha: 32.0
  targets:
  - attention
  - mlp
  - experts
rollout:
  servers: 1
  tensor: 1
  urls: []
  python: ''
  colocate: false
  memory_share: null
  cpu_cache_gb: 1
  max_requests: 512
  transport: auto
  bucket_mb: 512.0
  max_staleness: 1
  max_logprob_gap: 0.25
  timeout_seconds: 900.0
  arguments: []
teacher:
  url: http://127.0.0.1:43145/v1
  model: stand-in
  key_variable: ''
  max_tokens: 2048
  temperature: null
  options: {}
  max_requests: 32
  timeout_seconds: 300.0
  patience_seconds: 900.0
  max_total_tokens: 0
  template: ''
  warmup_steps: 1
  warmup_trains: distill
  reviews_per_step: 0
  stage: live
constructor:
  url: ''
  model: ''
  key_variable: ''
  max_tokens: 2048
  temperature: null
  options: {}
  max_requests: 32
  timeout_seconds: 300.0
  patience_seconds: 900.0
  max_total_tokens: 0
  path: ''
  servers: 1
  urls: []
eval:
  benchmarks:
  - gsm8k
  heldout_documents: 2
  heldout_share: 1.0
  every: 2
  stop_on_decline: true
  masks_per_document: 4
  masks_by: random
  mask_words: 1
  data:
    gsm8k: sums.jsonl
  custom: {}
  limit: 0
  samples: null
  temperature: null
  top_p: 1.0
  max_tokens: 8
  feedback: ''
  base: ''
checkpoint:
  every: 2
  minutes: 0.0
  keep: 2
  snapshot_every: 3
  allow_fresh_optimizer: false
run:
  dir: run
  steps: 4
  tokens: 0
  patience: 20
  function_seconds: 600.0
  seed: 0
  episodes_kept: 8
  record_samples: true
  replay: ''
  branch_from: ''
  profile_steps: []
  tensorboard: true
  wandb: ''
  accept_changes: false
plan:
  gpu: null
  gpus_per_node: 8
  host_memory_gb: null
  response_share: 0.5
  sampled_tokens_per_second: null
  trained_tokens_per_second: null
