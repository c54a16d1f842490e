"""TRL's trainers, for a `ShardDataset`."""

from trl import DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer

from shardstream.integrations.private_names import check_private_names
from shardstream.integrations.trl.dpo import ShardDPOTrainer
from shardstream.integrations.trl.kto import ShardKTOTrainer
from shardstream.integrations.trl.reward import ShardRewardTrainer
from shardstream.integrations.trl.sft import ShardSFTTrainer

__all__ = ["ShardDPOTrainer", "ShardKTOTrainer", "ShardRewardTrainer", "ShardSFTTrainer"]

# Only SFTTrainer has a public counterpart of `_prepare_dataset`: `skip_prepare_dataset`.
for _base_class in (DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer):
    check_private_names("trl", _base_class, "_metrics", "_prepare_dataset", "_total_train_tokens")
check_private_names("trl", DPOTrainer, "_precompute_engine", "_precompute_ref_logps")
check_private_names("trl", KTOTrainer, "_compute_kl_logps")
