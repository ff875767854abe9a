"""Code that runs inside a vLLM server, whose environment may lack this package's other dependencies."""

# Set in the environment of a server that this project started.
SERVER_VARIABLE = "ALIVE_VLLM_SERVER"
# The path of the CPU kernels that we compiled, if the server needs them.
KERNELS_VARIABLE = "ALIVE_VLLM_CPU_KERNELS"
# Set where a server has to return the experts that it chose, which takes our help on a CPU.
ROUTES_VARIABLE = "ALIVE_VLLM_ROUTES"
# Set where the model has latent attention. The key is that of its inner norms' epsilon in the model's config.
LATENT_VARIABLE = "ALIVE_VLLM_LATENT"
LATENT_EPSILON_KEY = "latent_norm_eps"
# Set where the model has gated delta nets.
DELTA_NET_VARIABLE = "ALIVE_VLLM_DELTA_NET"
# Set where a server quantises its weights to FP8, which takes our help on a CPU.
FP8_VARIABLE = "ALIVE_VLLM_FP8"
# The methods that we add to each worker, for the check of its weights.
ERASE_METHOD = "alive_erase_weights"
REPORT_METHOD = "alive_report_weights"
# The names under which vLLM knows our weight transfer engines.
FILE_ENGINE = "alive_files"
IPC_ENGINE = "alive_ipc"
# A run holds a server for as long as it keeps a request to this route open. The header names the run.
HOLD_ROUTE = "/alive/hold"
RUN_HEADER = "x-alive-run"
# This route tells the settings that shape a server's outputs.
SETTINGS_ROUTE = "/alive/settings"
