"""OpenAI's dialect: chat, completions and models, with vLLM's and FastDeploy's additions."""
