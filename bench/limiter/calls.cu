// The cost of single calls, through the statically linked runtime. Prints one line of JSON.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

__global__ void nothing() {}

static double microseconds() {
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    fprintf(stderr, "%s\n", cudaGetErrorString(status));
    exit(1);
}

// The median over bursts of the mean time per call, so that every cost inside a burst is counted.
template <class Call, class Between> static double per_call(int bursts, int calls, Call call, Between between) {
    std::vector<double> means;
    for (int burst = 0; burst < bursts; burst++) {
        double began = microseconds();
        for (int i = 0; i < calls; i++) call();
        means.push_back((microseconds() - began) / calls);
        between();
    }
    std::sort(means.begin(), means.end());
    return means[means.size() / 2];
}

static double allocate_and_free(int bursts, int calls) {
    void *buffer;
    return per_call(bursts, calls, [&] { check(cudaMalloc(&buffer, 4096)), check(cudaFree(buffer)); }, [] {});
}

int main(int, char **arguments) {
    void *buffer;
    double began = microseconds();
    check(cudaFree(nullptr));
    check(cudaMalloc(&buffer, 4096));
    printf("{\"context\": %.0f", microseconds() - began);
    if (strcmp(arguments[1], "context") != 0) {
        printf(", \"launch\": %.4f", per_call(41, 500, [] { nothing<<<1, 1>>>(); }, [] {
                   check(cudaDeviceSynchronize());
                   std::this_thread::sleep_for(std::chrono::milliseconds(3));
               }));
        printf(", \"allocate\": %.4f", allocate_and_free(31, 200));
    }
    if (strcmp(arguments[1], "all") == 0) {
        for (int i = 0; i < 20000; i++) check(cudaMalloc(&buffer, 4096));
        printf(", \"allocate_crowded\": %.4f", allocate_and_free(15, 100));
    }
    puts("}");
}
