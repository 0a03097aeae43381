// The common uses of nvidia-smi: the table, -L, and the two CSV queries.
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fields.h"

// The real program's exit statuses.
enum { BAD_ARGUMENT = 2, NO_SUCH_DEVICE = 6, NO_DRIVER = 9, GPU_LOST = 15, MOST_COLUMNS = 64 };

#define RULE "+------------------------------------------------------------------------------+\n"

static const struct column {
  const char *name;
  enum field field;
  const char *unit, *heading;
} columns[] = {
    {"index", INDEX, NULL, NULL},
    {"name", NAME, NULL, NULL},
    {"gpu_name", NAME, NULL, "name"},
    {"uuid", UUID, NULL, NULL},
    {"gpu_uuid", UUID, NULL, NULL},
    {"pci.bus_id", BUS_ID, NULL, NULL},
    {"gpu_bus_id", BUS_ID, NULL, NULL},
    {"driver_version", DRIVER_VERSION, NULL, NULL},
    {"compute_cap", COMPUTE_CAPABILITY, NULL, NULL},
    {"memory.total", MEMORY_TOTAL, "MiB", NULL},
    {"memory.reserved", MEMORY_RESERVED, "MiB", NULL},
    {"memory.used", MEMORY_USED, "MiB", NULL},
    {"memory.free", MEMORY_FREE, "MiB", NULL},
    {"utilization.gpu", GPU_UTILIZATION, "%", NULL},
    {"utilization.memory", MEMORY_UTILIZATION, "%", NULL},
    {"temperature.gpu", TEMPERATURE, NULL, NULL},
    {"power.draw", POWER, "W", NULL},
    {"power.limit", POWER_LIMIT, "W", NULL},
    {"clocks.sm", SM_CLOCK, "MHz", "clocks.current.sm"},
    {"clocks.mem", MEMORY_CLOCK, "MHz", "clocks.current.memory"},
    {"mig.mode.current", MIG_MODE, NULL, NULL},
    {"pid", PID, NULL, NULL},
    {"process_name", PROCESS_NAME, NULL, NULL},
    {"used_memory", PROCESS_MEMORY, "MiB", "used_gpu_memory"},
    {"used_gpu_memory", PROCESS_MEMORY, "MiB", NULL},
    {NULL, 0, NULL, NULL},
};

static enum { TABLE, LIST, GPU_QUERY, PROCESS_QUERY } mode;
static const struct column *chosen[MOST_COLUMNS];
static unsigned chosen_count;
static bool csv, no_header, no_units;
static const char *only;

static void refuse(const char *problem, const char *word) {
  printf("%s: %s\nThis simulated nvidia-smi knows -L, -i, --query-gpu, --query-compute-apps and --format.\n", problem, word);
  exit(BAD_ARGUMENT);
}

static void choose_columns(char *list) {
  for (char *name; (name = strsep(&list, ","));) {
    const struct column *column = columns;
    name += strspn(name, " ");
    const char *wanted = mode == PROCESS_QUERY && !strcmp(name, "name") ? "process_name" : name;
    while (column->name && strcmp(column->name, wanted)) column++;
    if (!column->name || chosen_count == MOST_COLUMNS) refuse("Not a valid field to query", name);
    chosen[chosen_count++] = column;
  }
}

static void read_options(int count, char **words) {
  static const struct option options[] = {
      {"list-gpus", no_argument, NULL, 'L'},    {"id", required_argument, NULL, 'i'},
      {"query-gpu", required_argument, NULL, 'g'}, {"query-compute-apps", required_argument, NULL, 'p'},
      {"format", required_argument, NULL, 'f'}, {0},
  };
  opterr = 0;
  for (int option; (option = getopt_long(count, words, "Li:", options, NULL)) != -1;) {
    switch (option) {
    case 'L': mode = LIST; break;
    case 'i': only = optarg; break;
    case 'g':
    case 'p':
      mode = option == 'g' ? GPU_QUERY : PROCESS_QUERY;
      choose_columns(optarg);
      break;
    case 'f':
      csv = strstr(optarg, "csv");
      no_header = strstr(optarg, "noheader");
      no_units = strstr(optarg, "nounits");
      break;
    default: refuse("Unknown option", words[optind - 1]);
    }
  }
  if (optind < count) refuse("Unknown option", words[optind]);
  if (chosen_count && !csv) refuse("A query needs", "--format=csv");
}

static void print_csv_header(void) {
  for (unsigned i = 0; i < chosen_count; i++) {
    printf("%s%s", i ? ", " : "", chosen[i]->heading ? chosen[i]->heading : chosen[i]->name);
    if (chosen[i]->unit) printf(" [%s]", chosen[i]->unit);
  }
  putchar('\n');
}

static void print_csv(const struct row *row) {
  for (unsigned i = 0; i < chosen_count; i++) {
    const char *value = row->values[chosen[i]->field];
    printf("%s%s", i ? ", " : "", *value ? value : "[N/A]");
    if (*value && chosen[i]->unit && !no_units) printf(" %s", chosen[i]->unit);
  }
  putchar('\n');
}

static void print_gpu(const struct row *row, bool first) {
  const char(*value)[TEXT_SIZE] = row->values;
  char memory[2 * TEXT_SIZE + 16] = "Not Supported";
  if (first) {
    printf(RULE "| NVIDIA-SMI (simulated)    Driver Version: %-14s CUDA Version: %-5s |\n" RULE, value[DRIVER_VERSION], value[CUDA_LEVEL]);
    printf("| GPU  %-22s %-16s %22s GPU-Util |\n" RULE, "Name", "Bus-Id", "Memory-Usage");
  }
  if (*value[MEMORY_TOTAL]) sprintf(memory, "%sMiB / %sMiB", value[MEMORY_USED], value[MEMORY_TOTAL]);
  printf("| %3s  %-22.22s %-16s %22s %7s%% |\n", value[INDEX], value[NAME], value[BUS_ID], memory, value[GPU_UTILIZATION]);
}

static void print_process(const struct row *row) {
  const char(*value)[TEXT_SIZE] = row->values;
  printf("| %3s %9s  %-48.48s %9sMiB |\n", value[INDEX], value[PID], value[PROCESS_NAME], value[PROCESS_MEMORY]);
}

static bool is_wanted(const struct row *row) {
  return !only || !strcmp(only, row->values[INDEX]) || !strcmp(only, row->values[UUID]) || !strcasecmp(only, row->values[BUS_ID]);
}

static void print_process_table(void) {
  struct row row;
  unsigned found = 0;
  printf(RULE "| GPU %9s  %-48s %12s |\n" RULE, "PID", "Process name", "GPU Memory");
  for (unsigned index = 0; index < count_gpus(); index++)
    if (!read_gpu(index, &row) && is_wanted(&row)) found += visit_processes(index, &row, print_process);
  if (!found) printf("| %-76s |\n", "No running processes found");
  printf(RULE);
}

int main(int count, char **words) {
  read_options(count, words);
  const char *problem = open_nvml();
  if (problem) {
    printf("Failed to initialize NVML: %s\n", problem);
    return NO_DRIVER;
  }
  if (chosen_count && !no_header) print_csv_header();
  int status = 0;
  unsigned shown = 0;
  for (unsigned index = 0; index < count_gpus(); index++) {
    struct row row;
    problem = read_gpu(index, &row);
    if (!is_wanted(&row)) continue;
    if (problem) {
      printf("Unable to determine the device handle for GPU%u: %s\n", index, problem);
      status = GPU_LOST;
      continue;
    }
    if (mode == LIST) {
      printf("GPU %u: %s (UUID: %s)\n", index, row.values[NAME], row.values[UUID]);
      list_mig_devices(index);
    } else if (mode == GPU_QUERY) print_csv(&row);
    else if (mode == PROCESS_QUERY) visit_processes(index, &row, print_csv);
    else print_gpu(&row, !shown);
    shown++;
  }
  if (shown && mode == TABLE) print_process_table();
  if (shown || status) return status;
  puts("No devices were found");
  return NO_SUCH_DEVICE;
}
