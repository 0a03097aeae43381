// nvidia-cuda-mps-control: starts the daemon, or passes it the commands on standard input.
#include <dlfcn.h>
#include <string.h>

#include "daemon.h"

// NVIDIA does not say which driver brought multi-user mode. Here it is this one.
#define FIRST_MULTI_USER_BRANCH 570

static int driver_branch(void) {
  char version[80] = "";
  void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  if (nvml && ((int (*)(void))dlsym(nvml, "nvmlInit_v2"))() == 0)
    ((int (*)(char *, unsigned))dlsym(nvml, "nvmlSystemGetDriverVersion"))(version, sizeof version);
  return atoi(version);
}

static int pass_commands(void) {
  int daemon = mps_connect();
  if (daemon < 0) return fputs("Cannot find MPS control daemon process\n", stderr), 1;
  for (char text[LONGEST_MESSAGE]; fgets(text, sizeof text, stdin);) {
    if (send(daemon, text, strlen(text), MSG_NOSIGNAL) < 0) return 1;
    bool quits = !strncmp(text, "quit", 4);
    if (recv(daemon, text, sizeof text, 0) <= 0) return !quits;
    fputs(text, stdout);
  }
  return 0;
}

int main(int count, char **arguments) {
  bool background = false, foreground = false, multi_user = false;
  for (char **word = arguments + 1; word < arguments + count; word++) {
    bool asks_for_users = !strcmp(*word, "-M") || !strcmp(*word, "-multiuser-server");
    if (!strcmp(*word, "-d")) background = true;
    else if (!strcmp(*word, "-f")) foreground = true;
    else if (asks_for_users && driver_branch() >= FIRST_MULTI_USER_BRANCH) multi_user = true;
    else return fputs("Usage: nvidia-cuda-mps-control [-d | -f]\n", stderr), 1;
  }
  return background || foreground ? daemon_run(multi_user, background) : pass_commands();
}
