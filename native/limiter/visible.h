/* Reading the value of CUDA_VISIBLE_DEVICES. */
#pragma once

/* Appends to `list` the granted GPUs that `asked` names, or all for NULL, as UUIDs with commas between. */
void aq_list_visible_gpus(const char *asked, char *list);
/* The index that CUDA gives the machine's GPU `index`. -1 if it is hidden. */
int aq_place_among_visible(const char *asked, const char *uuid, int index);
