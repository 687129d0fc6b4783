/* Runs roomd's two file calls for layers as a program of their own, with no room around them. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "layer.h"

bool in_gvisor;

int main(int argc, char **argv) {
    if (argc < 2) return 1;
    int error = strcmp(argv[1], "layer") ? store_layer(argv[2], argv[3], *argv[4] == '1') : list_layer(argv + 2);
    fflush(stdout);
    _exit(error); /* as roomd's children do, which free nothing */
}
