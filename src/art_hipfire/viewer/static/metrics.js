// The metrics that a run's and a step's pages show first.

import { percent } from "./format.js";

const OUTCOMES = [
  { title: "Reward", key: "train/reward" },
  { title: "Validation", key: "val/reward" },
  { title: "Failure rate", key: "train/exception_rate", format: percent },
  { title: "Validation failures", key: "val/exception_rate", format: percent, unlessZero: true },
];
const HEALTH = [
  { title: "Loss", key: "loss/train" },
  { title: "Throughput", key: "throughput/sampled_tokens_per_second", unit: "sampled tokens a second" },
  { title: "Logprob gap", key: "parity/logprob_gap_max" },
  { title: "Cache reuse", key: "sampled/cached_share", format: percent },
];

// Returns the main metrics, with the script's `own` keys after the rewards and failures.
export function mainMetrics(own = []) {
  return [...OUTCOMES, ...own.map((key) => ({ title: key.replace(/^train\//, ""), key })), ...HEALTH];
}
