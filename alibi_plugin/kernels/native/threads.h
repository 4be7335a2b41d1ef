// Shares tasks out over threads. Each takes the next when it is free, so a thread that loses its core delays one task.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

struct Threads {
    // torch's own GOMP_parallel, if it has one. Its threads spin between calls, and would compete with a second pool.
    void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
    int64_t count;

    // Each thread calls `new_worker` once, and then what it returns for each of its tasks. False if memory ran out.
    template <class NewWorker>
    bool run(int64_t tasks, NewWorker new_worker) const {
        std::atomic<int64_t> next{0};
        std::atomic<bool> failed{false};
        auto work = [&] {
            try {
                auto worker = new_worker();
                for (int64_t task; (task = next++) < tasks;) worker(task);
            } catch (const std::exception&) {
                failed = true;
            }
        };
        if (count == 1 || tasks == 1) work();
        else if (parallel) parallel([](void* each) { (*static_cast<decltype(work)*>(each))(); }, &work, count, 0);
        else in_new_threads(work, std::min(count, tasks));
        return !failed;
    }

   private:
    template <class Work>
    static void in_new_threads(Work& work, int64_t count) {
        std::vector<std::thread> others;
        while (--count) others.emplace_back(work);
        work();
        for (auto& other : others) other.join();
    }
};
