// Finding one's way among MIG devices, which follow the cards in `node->gpus`. node.h includes this.
#pragma once

static inline bool is_mig_device(unsigned index) { return index >= MAX_GPUS; }
// The entry for the compute instance that starts at that slice of the card, whether or not there is one.
static inline unsigned mig_device(unsigned card, unsigned slice) { return MAX_GPUS + card * MIG_SLICES + slice; }
// A card's is itself.
static inline unsigned mig_card(unsigned index) { return is_mig_device(index) ? (index - MAX_GPUS) / MIG_SLICES : index; }

// NULL unless a GPU instance starts there.
static inline const struct mig_profile *mig_profile_at(unsigned card, unsigned start) {
  uint32_t number = node->gpus[card].instances[start].profile;
  return number ? &node->gpus[card].profiles[number - 1] : NULL;
}

static inline unsigned mig_gpu_instance_id(unsigned index) {
  return node->gpus[mig_card(index)].instances[node->gpus[index].instance_start].id;
}

static inline unsigned mig_compute_instance_id(unsigned index) {
  return (index - MAX_GPUS) % MIG_SLICES - node->gpus[index].instance_start;
}

// Whether `index` is `whole` or one of its MIG devices.
static inline bool is_part_of(unsigned index, unsigned whole) { return index == whole || mig_card(index) == whole; }
