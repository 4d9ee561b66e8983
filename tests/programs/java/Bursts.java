package app;

import java.lang.reflect.Field;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import sun.misc.Unsafe;

/** Threads take turns at a burst of native work. Each keeps one block, so its arena keeps the whole burst. */
public class Bursts {
    public static void main(String[] arguments) throws Exception {
        Field field = Unsafe.class.getDeclaredField("theUnsafe");
        field.setAccessible(true);
        Unsafe unsafe = (Unsafe) field.get(null);
        for (int thread = 0; thread < 16; thread++) {
            ExecutorService executor = Executors.newSingleThreadExecutor();
            executor.submit(() -> {
                long[] blocks = new long[200];
                for (int i = 0; i < blocks.length; i++) {
                    blocks[i] = unsafe.allocateMemory(50_000);
                    unsafe.setMemory(blocks[i], 50_000, (byte) 1);
                }
                for (int i = 0; i < blocks.length - 1; i++) unsafe.freeMemory(blocks[i]);
            }).get();
        }
        System.out.println("ready");
        System.in.read();
        System.exit(0);
    }
}
