{
 "model": {
  "path": "model",
  "dtype": "float32"
 },
 "selfplay": {
  "documents_per_step": 2,
  "tasks_per_document": 3,
  "solutions_per_task": 3,
  "mask": "_"
 },
 "objective": {
  "algorithm": "gspo",
  "updates_per_step": 2
 },
 "optimizer": {
  "lr": 0.001,
  "epsilon": 1e-05
 },
 "data": {
  "path": "corpus.jsonl",
  "max_tokens": 32
 },
 "rollout": {
  "cpu_cache_gb": 1,
  "max_staleness": 1
 },
 "prompts": {
  "constructor": {
   "template": "Pick: {document}",
   "pattern": "([a-dA-D])",
   "max_tokens": 32
  },
  "solver": {
   "template": "Fill: {query}",
   "pattern": "([a-dA-D])",
   "max_tokens": 32
  },
  "reviewer": {
   "template": "{solution} or {target}?",
   "pattern": "([01])",
   "max_tokens": 48
  },
  "fcp": {
   "template": "Fill: {query} {critique}"
  }
 },
 "parallel": {
  "tensor": 2,
  "expert": 2
 },
 "teacher": {
  "model": "stand-in",
  "warmup_steps": 1
 },
 "eval": {
  "heldout_documents": 2,
  "every": 2,
  "benchmarks": [
   "gsm8k"
  ],
  "data": {
   "gsm8k": "sums.jsonl"
  },
  "max_tokens": 8
 },
 "checkpoint": {
  "every": 2,
  "snapshot_every": 3
 },
 "run": {
  "dir": "run",
  "steps": 4,
  "record_samples": true
 }
}